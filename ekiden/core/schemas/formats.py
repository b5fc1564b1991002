"""The values of `format`, as regular expressions. Each allows only what validators, pydantic and zod agree on."""

_HEX = "[0-9A-Fa-f]"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_LEAP_YEAR = "(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
_MONTH_AND_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{_CLOCK})"
_DAYS, _HOURS = "(?:#Y(?:#M(?:#D)?)?|#M(?:#D)?|#D)", "T(?:#H(?:#M(?:#S)?)?|#M(?:#S)?|#S)"

_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL})*"
_EMAIL = rf"[A-Za-z0-9_+-]+(?:[.'][A-Za-z0-9_+-]+)*@(?:{_LABEL}\.)+[A-Za-z]{{2,24}}"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"


def _any_of(numbers: range) -> str:
    return f"(?:{'|'.join(map(str, numbers))})"


def _groups(minimum: int, maximum: int) -> str:
    """Return a pattern for so many of an IPv6 address's groups."""
    some = f"(?:{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{{max(minimum - 1, 0)},{maximum - 1}}})"
    return some + "?" * (not minimum) if maximum else ""


def _ipv4_network(prefix: int) -> str:
    """Return a pattern for the networks with a prefix of this length, whose other bits are zero."""
    bits = (min(max(prefix - 8 * index, 0), 8) for index in range(4))
    return r"\.".join(_OCTET if kept == 8 else _any_of(range(0, 256, 256 >> kept)) for kept in bits) + f"/{prefix}"


def _uri_character(also: str) -> str:
    return f"(?:[A-Za-z0-9._~!$&'()*+,;={also}-]|%{_HEX}{{2}})"


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(digit: str, padding: str = "=") -> str:
    return f"(?:{digit}{{4}})*(?:{digit}[AQgw](?:{padding}){{2}}|{digit}{{2}}[AEIMQUYcgkosw048]{padding})?"


def _json(depth: int) -> str:
    string = r'"(?:[^"\\\x00-\x1f]|\\["\\nrt])*"'
    scalar = rf"{string}|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?|true|false|null"
    if not depth:
        return f"(?:{scalar})"
    item = _json(depth - 1)
    pair = f"{string}: ?{item}"
    return rf"(?:{scalar}|\[(?:{item}(?:, ?{item})*)?\]|\{{(?:{pair}(?:, ?{pair})*)?\}})"


_IPV6 = f"(?:{'|'.join([_groups(8, 8), *(f'{_groups(left, left)}::{_groups(0, 7 - left)}' for left in range(8))])})"
_IPV4_INTERFACE, _IPV6_INTERFACE = f"{_IPV4}(?:/{_any_of(range(33))})?", f"{_IPV6}(?:/{_any_of(range(129))})?"
_IPV4_NETWORK = "|".join(map(_ipv4_network, range(33)))
_IPV6_NETWORK = "|".join([f"{_IPV6}/128", *(f"{_groups(n, n)}::/{_any_of(range(16 * n, 129))}" for n in range(8))])

# URL parsers take a name whose last label is a number for an address, and know no port above 65535.
_HOST = rf"(?:(?:[A-Za-z0-9_-]+\.)*[A-Za-z][A-Za-z0-9_-]*|{_IPV4}|\[{_IPV6}\])"
_PORT = "(?::(?:[1-5]?[0-9]{1,4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5]))?"
_SCHEME, _USER = "[A-Za-z][A-Za-z0-9+.-]*:", f"(?:{_uri_character(':')}+@)?"
_PATH, _SEGMENTS = f"(?:/{_uri_character(':@/')}*)?", f"{_uri_character(':@')}{_uri_character(':@/')}*"
_QUERY = rf"(?:\?{_uri_character(':@/?')}*)?(?:#{_uri_character(':@/?')}*)?"
_URI = f"(?:{_SCHEME}(?://{_USER}{_HOST}{_PORT}{_PATH}|/?{_SEGMENTS})|file://{_PATH}){_QUERY}"
_URI_REFERENCE = f"{_URI}|/?(?:{_uri_character('@')}+{_PATH})?{_QUERY}"

_REGEX_CLASS = r"\[\^?(?:a-z|A-Z|0-9|a-f|A-F|\\[dws]|[A-Za-z0-9_ .,:;@/+*#%])+-?\]"
_REGEX_REPEAT = r"(?:[*+?]\??|\{[0-9]{1,2},?\}|\{[01],[1-9][0-9]?\})?"
_REGEX_PIECE = rf"(?:(?:[^\\\[\](){{}}*+?|^$\n]|\\[dwsDWS.*+?|^$/\\(){{}}\[\]-]|{_REGEX_CLASS}){_REGEX_REPEAT}|[|^$])"
_REGIONS = "Africa|America|Antarctica|Arctic|Asia|Atlantic|Australia|Etc|Europe|Indian|Pacific"
_URL_DIGIT = "[A-Za-z0-9_-]"

# "" allows any text.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|#W)".replace("#", "[0-9]{1,6}"),
    **dict.fromkeys(["email", "idn-email"], _EMAIL),
    "name-email": rf"{_EMAIL}|[A-Za-z]+(?: [A-Za-z]+)* <{_EMAIL}>",
    **dict.fromkeys(["hostname", "idn-hostname"], _HOSTNAME),
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}",
    "ipv4network": _IPV4_NETWORK,
    "ipv6network": _IPV6_NETWORK,
    "ipvanynetwork": f"{_IPV4_NETWORK}|{_IPV6_NETWORK}",
    **dict.fromkeys(["uri", "url", "iri"], _URI),
    **dict.fromkeys(["uri-reference", "iri-reference"], _URI_REFERENCE),
    "multi-host-uri": f"{_SCHEME}//{_USER}{_HOST}{_PORT}(?:,{_HOST}{_PORT})*{_PATH}{_QUERY}",
    "uuid": _uuid(),
    **{f"uuid{version}": _uuid(str(version), "[89ABab]") for version in range(1, 9)},
    **dict.fromkeys(["base64", "byte"], _base64("[A-Za-z0-9+/]")),
    "base64url": _base64(_URL_DIGIT),
    "jwt": rf"eyJ{_URL_DIGIT}+\.{_URL_DIGIT}+\.{_URL_DIGIT}*",
    "json-pointer": "(?:/(?:[^~/]|~[01])*)*",
    "json-string": _json(2),
    "regex": rf"(?:{_REGEX_PIECE}|\((?:\?:)?{_REGEX_PIECE}*\){_REGEX_REPEAT})*",
    "zoneinfo": f"UTC|(?:{_REGIONS})/[A-Za-z0-9_/+-]+",
    "fraction": r"-?[0-9]+(?:/[1-9][0-9]*|\.[0-9]+)?",
    "decimal": r"-?[0-9]+(?:\.[0-9]+)?",
    **dict.fromkeys(["path", "file-path", "directory-path"], r"[^\x00]+"),
    **dict.fromkeys(["binary", "password", "unknown"], ""),
}
