"""The archive: plain CSV and JSONL files, appended in segments. docs/archive.md is its definition."""
