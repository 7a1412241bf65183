"""The names of files that hold credentials. They are never copied, and get a slow digest."""

import fnmatch
import re

from hpcnb.experiment.file_versions import SECRET_SCHEME

_NAME_PATTERNS = (
    ".env", ".env.*", "*.env", ".envrc", ".Renviron", ".netrc", ".pgpass", ".my.cnf", ".pypirc",
    ".npmrc", ".s3cfg", ".boto", ".cdsapirc", ".git-credentials", "rclone.conf", "kaggle.json",
    "credentials", "credentials.*", "*[-_.]credentials.*", "secrets", "secrets.*", ".secrets*",
    "client_secret*.json", "service[-_]account*.json", "token.json", "token.txt", "*.token",
    "*.pem", "*.key", "*.p12", "*.pfx", "*.keytab", "id_rsa*", "id_ecdsa*", "id_ed25519*",
    ".ssh", ".aws", ".azure", ".gnupg", ".kube", ".docker", ".kaggle",
)  # fmt: skip


def is_credential(path: str) -> bool:
    return bool(_match_name(path.rpartition("/")[2]))


def choose_version_scheme(path: str, default_scheme: str = "") -> str:
    return SECRET_SCHEME if is_credential(path) else default_scheme


_match_name = re.compile("|".join(map(fnmatch.translate, _NAME_PATTERNS))).match
