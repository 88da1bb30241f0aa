"""Images that are packed into tar or Parquet files."""
