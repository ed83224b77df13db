"""Table sources: files or in-memory frames whose rows are distributed over the ranks."""
