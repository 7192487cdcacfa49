"""The parts of the comparisons with llama.cpp and ik_llama.cpp."""
