"""The POST of `ekiden verify`. Its reply is a line of JSON for each finding."""

from pydantic import BaseModel, TypeAdapter, ValidationError

from ekiden.core.errors import InvalidRequestError
from ekiden.core.request import first_problem
from ekiden.router.gateways.http.exchange import Exchange
from ekiden.router.inputs.body_limits import TooLargeError
from ekiden.router.router import Router
from ekiden.router.verify.order import BOUNDS, Order
from ekiden.router.verify.verification import Verification

_MAX_BODY_BYTES = 2**16  # It is parsed on the event loop.


class _SignedOrder(BaseModel):
    challenge: str
    order: str  # In JSON, as it was signed.
    proof: str


async def verify(router: Router, call: Exchange) -> None:
    received = 0

    def add_bytes(size: int) -> None:
        nonlocal received
        if (received := received + size) > _MAX_BODY_BYTES:
            raise TooLargeError(_MAX_BODY_BYTES)

    try:
        signed = _SignedOrder.model_validate_json(await call.receive_body(add_bytes))
    except ValidationError as error:
        raise first_problem(error) from None
    with router.verify_gate.admit(signed.challenge, signed.order, signed.proof):
        verification = Verification(router, _read_order(signed.order), call.record.span.trace, call.send_line)
        await call.stream_lines(verification.run())


def _read_order(text: str) -> Order:
    try:
        order = TypeAdapter(Order).validate_json(text)
    except ValidationError as error:
        raise first_problem(error, "order") from None
    for name, (least, most) in BOUNDS.items():
        if not least <= getattr(order, name) <= most:
            raise InvalidRequestError(f"order.{name}", f"must be from {least} to {most}")
    return order
