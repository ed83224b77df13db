"""Reading of files, frames and arrays into a table of typed columns, and writing of results."""
