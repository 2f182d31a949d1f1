"""OpenAI's requests and replies, for every contract that answers them."""
