"""The tokens of XTML, Kimi K3's format. A tag is a token that opens or closes, its name and attributes, and SEP."""

OPEN, CLOSE, SEP = "<|open|>", "<|close|>", "<|sep|>"
TOKENS = OPEN, CLOSE, SEP
END_OF_MESSAGE = "<|end_of_msg|>"


def opening(tag: str) -> str:
    return OPEN + tag + SEP


def closing(tag: str) -> str:
    return CLOSE + tag + SEP


def escape(value: str) -> str:
    """Return an attribute's value as it stands between its quotes."""
    return value.replace("&", "&amp;").replace('"', "&quot;")


def unescape(text: str) -> str:
    return text.replace("&quot;", '"').replace("&amp;", "&")


ASSISTANT = opening('message role="assistant"')
RESPOND = closing("think") + opening("response")  # Between the reasoning and the content.
