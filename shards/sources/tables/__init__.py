"""Label tables and `path label` lists: their rows, what each column means, and where their files are."""
