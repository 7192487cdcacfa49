"""For each family, how llama.cpp's converter stores it."""
