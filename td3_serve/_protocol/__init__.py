"""What a client and a server agree on: addresses, frames, tokens and limits."""
