"""Language models that answer a chat. llama.cpp runs them, templates and tokenises for them."""
