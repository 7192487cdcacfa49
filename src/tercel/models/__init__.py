"""One file for each family of models, and for each kind of draft head. Start reading at llama.py."""
