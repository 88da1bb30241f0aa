"""Images that are read in place from WebDataset's tar files and Hugging Face's Parquet files."""
