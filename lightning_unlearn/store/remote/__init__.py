"""A store in an S3 bucket. docs/contributing/remote-store.md describes its layout and its rules."""
