"""Data as people have it: CSV, workbooks, Parquet, JSON and folders of documents."""
