"""Where tables come from: files, dataframes and arrays."""
