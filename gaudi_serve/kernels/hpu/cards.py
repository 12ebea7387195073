"""Lists this machine's cards and picks one, without the bridge and without opening any."""

import csv
import os
import re
import subprocess
from typing import NamedTuple

from gaudi_serve.kernels.registry import DeviceError

VISIBLE_MODULES = "HABANA_VISIBLE_MODULES"  # which Ray sets for each worker
MODULE_ID = "HLS_MODULE_ID"  # the one that the bridge opens

NO_CARD = (
    "hl-smi finds no Gaudi card: install Intel's driver, and start a container with "
    "`--runtime=habana -e HABANA_VISIBLE_DEVICES=all`"
)

_QUERY = ["hl-smi", "-Q", "module_id,name,driver_version,memory.used", "-f", "csv,noheader"]
_MAX_IDLE_MIB = 1024  # an idle card shows 768, which its driver keeps


class Card(NamedTuple):
    module_id: str
    model: str
    driver: str
    is_busy: bool


def list_cards() -> list[Card]:
    try:
        output = subprocess.run(_QUERY, capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    rows = csv.reader(output.splitlines(), skipinitialspace=True)
    return sorted(
        Card(module_id, model, driver, _mebibytes(used) > _MAX_IDLE_MIB)
        for module_id, model, driver, used in (row for row in rows if len(row) == 4)
    )


def count_cards() -> int:
    cards = list_cards()
    visible = _visible_modules()
    return len(cards) if visible is None else min(len(cards), len(visible))


def choose_card(rank: int) -> Card:
    """The card that Ray assigned, or else one of those that this process may use."""
    cards = list_cards()
    if not cards:
        raise DeviceError(NO_CARD)
    visible = _visible_modules()
    if visible == []:
        raise DeviceError(
            f"this process was given no card ({VISIBLE_MODULES} is empty): "
            "a worker's ray_actor_options must keep `resources: {HPU: 1}`"
        )
    allowed = cards if visible is None else [_find(cards, module) for module in visible]
    if MODULE_ID in os.environ and len(allowed) > 1:
        return _find(allowed, os.environ[MODULE_ID])
    idle = [card for card in allowed if not card.is_busy] or allowed
    return idle[rank % len(idle)]  # ranks start together, and must not all take the first


def _find(cards: list[Card], module_id: str) -> Card:
    """Ray numbers a node's cards from 0, though a container may hold, say, modules 4 and 5.

    So each of those numbers that is no module here stands for one of the modules beyond them.
    """
    by_id = {card.module_id: card for card in cards}
    numbers = [str(number) for number in range(len(cards))]
    aliases = zip(
        (number for number in numbers if number not in by_id),
        (card for card in cards if card.module_id not in numbers),
        strict=False,
    )
    if card := (by_id | dict(aliases)).get(module_id):
        return card
    raise DeviceError(
        f"there is no Gaudi module {module_id!r} here, only {', '.join(by_id)}: "
        f"correct {VISIBLE_MODULES} or {MODULE_ID}"
    )


def _visible_modules() -> list[str] | None:
    if VISIBLE_MODULES not in os.environ:
        return None
    return os.environ[VISIBLE_MODULES].replace(",", " ").split()


def _mebibytes(text: str) -> int:
    return int(digits[0]) if (digits := re.match(r"\d+", text)) else 0
