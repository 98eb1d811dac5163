"""Decompression of gzip and zstd content, up to a size limit."""

import gzip
import zlib
from compression import zstd
from io import BytesIO

from governance.errors import RefusedError
from governance.evidence.limits import MAX_DECOMPRESSED_BYTES

CHUNK_BYTES = 2**22


class Decompressor:
    """Decompresses the parts of one input, which share `MAX_DECOMPRESSED_BYTES`."""

    def __init__(self) -> None:
        self._byte_count = 0

    def decompress_content(self, content: memoryview, compression: str, file_name: str) -> memoryview:
        """Decompress `content`, where `compression` is gzip or zstd. Errors name `file_name`."""
        source = BytesIO(content)
        output = BytesIO()
        try:
            with gzip.open(source) if compression == "gzip" else zstd.open(source) as stream:
                while chunk := stream.read(CHUNK_BYTES):
                    self._byte_count += output.write(chunk)
                    if self._byte_count > MAX_DECOMPRESSED_BYTES:
                        cause = f"exceeds the limit of {MAX_DECOMPRESSED_BYTES:,} bytes when decompressed"
                        raise RefusedError(
                            f"{cause}; this limit does not apply to Parquet files", file=file_name
                        )
        except EOFError, OSError, zlib.error, zstd.ZstdError:
            raise RefusedError(f"is a corrupt or truncated {compression} file", file=file_name) from None
        return memoryview(output.getvalue())
