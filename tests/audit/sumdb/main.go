// Checks an audit bundle with Go's sumdb packages alone, following docs/audit-format.md.
//
//	verifier BUNDLE [EARLIER-CHECKPOINT]
package main

import (
	"encoding/json"
	"fmt"
	"io"
	"log"
	"os"
	"strconv"
	"strings"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
)

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func require(holds bool, problem string) {
	if !holds {
		log.Fatal(problem)
	}
}

func open(checkpoint, key string) tlog.Tree {
	verifier := must(note.NewVerifier(key))
	lines := strings.Split(must(note.Open([]byte(checkpoint), note.VerifierList(verifier))).Text, "\n")
	require(lines[0] == verifier.Name(), "wrong origin")
	return tlog.Tree{N: must(strconv.ParseInt(lines[1], 10, 64)), Hash: must(tlog.ParseHash(lines[2]))}
}

type entry struct {
	Seq, Entries int64
	Kind         string
	Device       *string
	PublicKey    string `json:"public_key"`
	Handover     string
}

func main() {
	lines := json.NewDecoder(must(os.Open(os.Args[1])))
	var header struct {
		Device     *string
		PublicKey  string `json:"public_key"`
		Checkpoint string
	}
	check(lines.Decode(&header))
	tree := open(header.Checkpoint, header.PublicKey)

	var stored []tlog.Hash
	hashes := tlog.HashReaderFunc(func(indexes []int64) (found []tlog.Hash, _ error) {
		for _, index := range indexes {
			found = append(found, stored[index])
		}
		return found, nil
	})
	var keys []string
	var count int64
	last := entry{Seq: -1}
	for {
		var line struct {
			Seq   int64
			Body  string
			Proof tlog.RecordProof
		}
		if err := lines.Decode(&line); err == io.EOF {
			break
		} else {
			check(err)
		}
		require(line.Seq > last.Seq, "out of order")
		last = entry{}
		check(json.Unmarshal([]byte(line.Body), &last))
		require(last.Seq == line.Seq, "wrong seq")
		if header.Device == nil {
			require(line.Seq == count, "gap")
			stored = append(stored, must(tlog.StoredHashes(line.Seq, []byte(line.Body), hashes))...)
		} else {
			check(tlog.CheckRecord(line.Proof, tree.N, tree.Hash, line.Seq, tlog.RecordHash([]byte(line.Body))))
		}
		if header.Device == nil || last.Device != nil && *last.Device == *header.Device {
			count++
		}
		if last.PublicKey != "" {
			if last.Seq > 0 {
				handover := open(last.Handover, last.PublicKey)
				require(handover.N == last.Seq, "wrong handover")
				require(header.Device != nil || handover.Hash == must(tlog.TreeHash(last.Seq, hashes)), "wrong handover")
				if last.Kind != "recovery" {
					open(last.Handover, keys[len(keys)-1])
				}
			}
			keys = append(keys, last.PublicKey)
		}
	}
	require(keys[len(keys)-1] == header.PublicKey, "wrong key")
	require(last.Seq == tree.N-1 && last.Kind == "export" && last.Entries == count, "incomplete")
	require(header.Device != nil || must(tlog.TreeHash(tree.N, hashes)) == tree.Hash, "wrong root")
	if len(os.Args) > 2 {
		earlier := open(string(must(os.ReadFile(os.Args[2]))), keys[0])
		check(tlog.CheckTree(must(tlog.ProveTree(tree.N, earlier.N, hashes)), tree.N, tree.Hash, earlier.N, earlier.Hash))
	}
	fmt.Printf("%d %x\n", tree.N, tree.Hash[:])
}
