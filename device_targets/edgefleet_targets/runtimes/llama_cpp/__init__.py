"""llama.cpp, through its own programs. Their interfaces last longer than its library does."""
