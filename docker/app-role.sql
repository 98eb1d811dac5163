-- Run once, when the database is made. `governance init` then gives this role its few rights.
\getenv password APP_PASSWORD
CREATE ROLE governance_app LOGIN PASSWORD :'password';
