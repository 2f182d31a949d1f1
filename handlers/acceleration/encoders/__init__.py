"""The fast path of BERT-style encoders on a CPU, which packs tokens instead of padding them."""
