"""The tokens of Harmony, gpt-oss's format. An answer is a row of messages, each with a header that names a channel."""

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"  # Of a message. The last two also end the answer.
TOKENS = START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN
ASSISTANT = f"{START}assistant"
NEXT_MESSAGE = END + ASSISTANT
FUNCTIONS = "functions."  # Before a tool's name, as the recipient of a call.
