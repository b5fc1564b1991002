"""The HTTP gateway, with a module for each API's requests and replies."""
