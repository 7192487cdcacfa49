"""What the Messages and Responses formats share: one turn of a chat, whose reply is a list of blocks."""
