"""llama.cpp's server: how it is asked, and how a lone GGUF's files are learnt from it."""
