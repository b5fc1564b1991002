"""Enforces `oneOf`, by narrowing each branch until none of its values can match another."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ekiden.core.schemas.keywords import UnenforceableError
from ekiden.core.schemas.resolver import Resolver, Schema, Variant, type_of

_MAX_DEPTH = 8  # Of the property that tells two objects apart.


class OneOf:
    """A rival's own `oneOf` is read as an `anyOf`. That makes it larger, and so rules out more and never less."""

    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver
        self._tags: dict[int, list[str] | None] = {}

    def narrow(self, variant: Variant) -> Variant:
        """Return a part of the variant that matches only its own branch of each `oneOf`."""
        for owner, index in variant.taken:
            if id(owner) not in self._tags:
                self._tags[id(owner)] = self._find_tag(owner)
            if (tag := self._tags[id(owner)]) is not None:
                variant = variant.having({"required": tag})
                continue
            for branch in owner["oneOf"][:index] + owner["oneOf"][index + 1 :]:
                for rival in self._resolver.variants([branch]):
                    if not self._are_disjoint(variant, rival, _MAX_DEPTH):
                        variant = self._tell_apart(variant, rival, owner)
        return variant

    def _find_tag(self, owner: Schema) -> list[str] | None:
        """The key whose listed values tell all branches apart, or [] if their own do. This spares comparing pairs."""
        branches = [self._resolver.variants([branch]) for branch in owner["oneOf"]]
        variants = [variant for branch in branches for variant in branch]
        if _are_distinct(branches):
            return []
        if all(variant.types == {"object"} for variant in variants):
            for key in variants[0].required | variants[0].keys:
                tags = [[tag for parent in branch for tag in self._property(parent, key)] for branch in branches]
                if all(key in variant.keys for variant in variants) and _are_distinct(tags):
                    return [key]
        return None

    def _tell_apart(self, variant: Variant, rival: Variant, owner: Schema) -> Variant:
        """Narrow it to objects that lack a property of the rival's, or have one that the rival cannot."""
        if "object" in variant.types and variant.enum is None:
            variant = replace(variant, types=frozenset(["object"]))
            if self._are_disjoint(variant, rival, _MAX_DEPTH):
                return variant
            if absent := [key for key in rival.required if key not in variant.required]:
                return variant.having({"properties": {min(absent, key=variant.keys.__contains__): False}})
            for key in variant.keys:
                if self._property(variant, key) and self._differ_at(key, variant, rival, _MAX_DEPTH):
                    return variant.having({"required": [key]})
        raise UnenforceableError("oneOf", owner, "has branches that may match the same value")

    def _are_disjoint(self, left: Variant, right: Variant, depth: int) -> bool:
        """Whether types, enums or a required property show that they have no value in common."""
        self._resolver.spend(1 + len(left.enum or ()) * len(right.enum or ()) // 64)
        for listed, other in (left, right), (right, left):
            if listed.values is not None:
                return not any(_may_hold(other, value) for value in listed.values)
        if (shared := left.types & right.types) == {"object"} and depth:
            return any(self._differ_at(key, left, right, depth - 1) for key in left.required | right.required)
        return not shared

    def _differ_at(self, key: str, left: Variant, right: Variant, depth: int) -> bool:
        rights = self._property(right, key)
        return all(self._are_disjoint(a, b, depth) for a in self._property(left, key) for b in rights)

    def _property(self, parent: Variant, key: str) -> list[Variant]:
        return self._resolver.variants(self._resolver.property_schemas(parent, key))


def _may_hold(variant: Variant, value: Any) -> bool:
    kind = "integer" if isinstance(value, float) and value.is_integer() else type_of(value)
    return kind in variant.types and (variant.enum is None or value in variant.enum.values())


def _are_distinct(branches: Sequence[Sequence[Variant]]) -> bool:
    """Whether each allows only listed scalars, and no two the same."""
    owners: dict[Any, int] = {}
    return all(
        variant.values is not None
        and all(not isinstance(v, dict | list) and owners.setdefault(v, index) == index for v in variant.values)
        for index, variants in enumerate(branches)
        for variant in variants
    )
