"""Parses perf's event syntax into attributes for perf_event_open."""

import os
import re
from dataclasses import dataclass, replace

from opstore.errors import UsageError, find_nearest_names
from opstore.perf.abi import PRECISE_SHIFT, Attr, Flag
from opstore.perf.event_names import CACHE, HARDWARE, RAW, SOFTWARE, TRACEPOINT, get_event_name
from opstore.perf.syscall import perf_event_open
from opstore.recorder import libpfm, sysfs
from opstore.recorder.generic_events import ALIASES, get_generic_encoding, list_generic_names
from opstore.recorder.sysfs import Pmu

USER_ONLY = Flag.EXCLUDE_KERNEL.value | Flag.EXCLUDE_HV.value
_EXCLUDE_HOST = 1 << 19
_EXCLUDE_FLAG_BY_MODIFIER = {"u": Flag.EXCLUDE_USER, "k": Flag.EXCLUDE_KERNEL, "h": Flag.EXCLUDE_HV}
_MAX_PRECISE_LEVEL = 3
_PMU_SHIFT = 32
_RAW = re.compile(r"r(?:0x)?([0-9a-fA-F]{1,16})")
_WITH_TERMS = re.compile(r"([^/]+)/([^/]*)/:?([^/]*)")
_MODIFIERS = re.compile(r"[ukhpPGHI]*")
_BUILTIN_TERMS = ("period", "freq", "name", *sysfs.CONFIG_FIELDS)

type Terms = list[tuple[str, str]]


@dataclass
class EventSpec:
    """An event's display name, kernel attributes and supported CPUs."""

    name: str
    attr: Attr
    cpus: list[int] | None = None
    """The CPUs that can count it, or None for all."""


def parse_events(text: str) -> list[EventSpec]:
    """Parse a comma-separated list. On a hybrid CPU, a hardware event gives a spec per core type."""
    if "{" in text or "}" in text:
        raise UsageError(f"{text} is a group, and events are sampled singly: drop the braces")
    if text.count("/") % 2:
        raise UsageError(f"{text} lacks a slash: write PMU/TERM=VALUE,.../")
    # A comma between a pair of slashes separates terms.
    event_texts = re.split(r",(?=[^/]*(?:/[^/]*/[^/]*)*$)", text)
    return [spec for event_text in event_texts for spec in _parse_event(event_text.strip())]


def get_default_events() -> list[EventSpec]:
    """Return `cycles` if the kernel can sample it, and otherwise `cpu-clock`."""
    cycles = parse_events("cycles")
    return parse_events("cpu-clock") if any(map(probe_event, cycles)) else cycles


def probe_event(spec: EventSpec, pid: int = 0, flags: int = USER_ONLY) -> OSError | None:
    """Open `spec` disabled and close it. Return the kernel's error, or None on success."""
    flags |= spec.attr.flags | Flag.DISABLED.value
    attr = replace(spec.attr, period=spec.attr.period or 1_000_000, flags=flags)
    cpu = spec.cpus[0] if spec.cpus else min(os.sched_getaffinity(0))
    try:
        os.close(perf_event_open(attr, pid, cpu))
    except OSError as error:
        return error
    return None


def _parse_event(event_text: str) -> list[EventSpec]:
    if not event_text:
        raise UsageError("an event's name is empty. `opstore events` lists the names")
    if match := _WITH_TERMS.fullmatch(event_text):
        name, terms_text, modifiers = match.groups()
        base_name = f"{name}/{terms_text}/"
        pmu = sysfs.list_pmus().get(name)
        specs = [_build_pmu_spec(pmu, terms_text)] if pmu else _resolve_event_name(name, terms_text)
    else:
        base_name, colon, modifiers = event_text.rpartition(":")
        if not colon or not _has_modifiers(base_name, modifiers):
            base_name, modifiers = event_text, ""
        specs = _resolve_event_name(base_name, "")
    if not specs:
        raise _build_unknown_event_error(base_name)
    if not _MODIFIERS.fullmatch(modifiers) or modifiers.count("p") > _MAX_PRECISE_LEVEL:
        raise UsageError(
            f"{event_text} has a wrong modifier: use u, k, h, G, H, I, p, pp, ppp or P"
        )
    for spec in specs:
        _apply_modifiers(spec, modifiers)
        spec.name = get_event_name(spec.attr, spec.name or base_name)
    return specs


def _has_modifiers(name: str, suffix: str) -> bool:
    """Return whether `suffix` is modifiers rather than a tracepoint name or a libpfm4 unit mask."""
    if re.fullmatch("[ukhp]+", suffix) or get_generic_encoding(name) or _RAW.fullmatch(name):
        return True
    return bool(_MODIFIERS.fullmatch(suffix)) and (":" in name or bool(_find_pmus_with_alias(name)))


def _find_pmus_with_alias(name: str) -> list[Pmu]:
    return [
        pmu for pmu in sysfs.list_pmus().values() if pmu.read_alias(name) and pmu.list_cpus() != []
    ]


def _resolve_event_name(name: str, terms_text: str) -> list[EventSpec]:
    """Look up `name` among generic events, PMU aliases, tracepoints and libpfm4, in that order.

    An empty `EventSpec.name` means that the caller uses the name as written.
    """
    encoding = get_generic_encoding(name)
    if encoding or _RAW.fullmatch(name):
        if (not encoding or encoding[0] != SOFTWARE) and (hybrid_pmus := sysfs.list_hybrid_pmus()):
            return [_build_pmu_spec(pmu, f"{name},{terms_text}".rstrip(",")) for pmu in hybrid_pmus]
        event_type, config = encoding or (RAW, int(name[1:], 16))
        spec = EventSpec("", Attr(type=event_type, config=config))
    elif alias_pmus := _find_pmus_with_alias(name):
        specs = [_build_pmu_spec(pmu, f"{name},{terms_text}".rstrip(",")) for pmu in alias_pmus]
        if len(specs) == 1 and not sysfs.list_hybrid_pmus() and "name=" not in terms_text:
            specs[0].name = ""
        return specs
    elif (tracepoint_id := sysfs.read_tracepoint_id(name)) is not None:
        spec = EventSpec("", Attr(type=TRACEPOINT, config=tracepoint_id))
    elif attr := libpfm.encode_event(name):
        hybrid_pmu = next((pmu for pmu in sysfs.list_hybrid_pmus() if pmu.type == attr.type), None)
        spec = EventSpec("", attr, hybrid_pmu.list_cpus() if hybrid_pmu else None)
    else:
        return []
    for term, value in _parse_terms(terms_text):
        _set_term(spec, None, term, value)
    return [spec]


def _parse_terms(terms_text: str) -> Terms:
    parts = (part.partition("=") for part in terms_text.split(",") if part.strip())
    return [(term.strip(), value.strip() if equals else "1") for term, equals, value in parts]


def _build_pmu_spec(pmu: Pmu, terms_text: str) -> EventSpec:
    spec = EventSpec(f"{pmu.name}/{terms_text}/", Attr(type=pmu.type), pmu.list_cpus())
    if spec.cpus == []:
        raise UsageError(f"{spec.name} cannot be counted: no CPU of {pmu.name} is online")
    explicit_terms: dict[str, str] = {}
    alias_terms: dict[str, str] = {}
    for term, value in _parse_terms(terms_text):
        encoding = get_generic_encoding(term) if pmu.is_core else None
        if term in _BUILTIN_TERMS or term in pmu.list_terms() or value != "1":
            explicit_terms[term] = value
        elif encoding and encoding[0] in (HARDWARE, CACHE) and sysfs.list_hybrid_pmus():
            spec.attr.type, spec.attr.config = encoding[0], encoding[1] | pmu.type << _PMU_SHIFT
        elif definition := pmu.read_alias(term):
            alias_terms.update(_parse_terms(definition))
        elif encoding and encoding[0] in (HARDWARE, CACHE):
            spec.attr.type, spec.attr.config = encoding
        elif _RAW.fullmatch(term):
            spec.attr.config = int(term[1:], 16)
        else:
            explicit_terms[term] = value
    # Set entire config fields first, so that they do not overwrite their bit fields.
    for term, value in sorted(
        (alias_terms | explicit_terms).items(), key=lambda item: item[0] not in _BUILTIN_TERMS
    ):
        _set_term(spec, pmu, term, value)
    return spec


def _set_term(spec: EventSpec, pmu: Pmu | None, term: str, text: str) -> None:
    if term == "name":
        spec.name = text.strip("'")
    elif term in ("period", "freq"):
        spec.attr.period = _parse_term_value(term, text, min_value=1, bit_count=63)
        spec.attr.flags &= ~Flag.FREQ.value
        spec.attr.flags |= Flag.FREQ.value if term == "freq" else 0
    elif term in sysfs.CONFIG_FIELDS:
        setattr(spec.attr, term, _parse_term_value(term, text))
    elif pmu and term in pmu.list_terms():
        pmu.set_term(spec.attr, term, _parse_term_value(term, text))
    else:
        known_names = [*(pmu.list_terms() + pmu.list_aliases() if pmu else ()), *_BUILTIN_TERMS]
        subject = pmu.name if pmu else "this event"
        raise UsageError(
            f"{subject} has no term {term}. Nearest: {', '.join(find_nearest_names(term, known_names))}"
        )


def _parse_term_value(term: str, text: str, min_value: int = 0, bit_count: int = 64) -> int:
    if text == "?":
        raise UsageError(f"this event needs a value for {term}: add {term}=VALUE to its terms")
    if re.fullmatch(r"[0-9]{1,20}|0[xX][0-9a-fA-F]+", text):
        value = int(text, 10 if text.isdecimal() else 16)
        if min_value <= value < 1 << bit_count:
            return value
    raise UsageError(
        f"{term} is a number from {min_value} up that fits {bit_count} bits; not {text!r}"
    )


def _apply_modifiers(spec: EventSpec, modifiers: str) -> None:
    attr, letters = spec.attr, set(modifiers)
    if letters & _EXCLUDE_FLAG_BY_MODIFIER.keys():
        attr.flags |= sum(
            flag.value
            for letter, flag in _EXCLUDE_FLAG_BY_MODIFIER.items()
            if letter not in letters
        )
    if "I" in letters:
        attr.flags |= Flag.EXCLUDE_IDLE.value
    if "G" in letters:
        attr.flags |= 0 if "H" in letters else _EXCLUDE_HOST
    elif not letters or letters & set("upH"):  # As perf does: some PMUs require it.
        attr.flags |= Flag.EXCLUDE_GUEST.value
    precise_level = modifiers.count("p")
    if "P" in letters:
        precise_level = next(
            (
                level
                for level in (3, 2, 1)
                if not probe_event(spec, 0, USER_ONLY | level << PRECISE_SHIFT)
            ),
            0,
        )
    if precise_level:
        attr.flags = (
            attr.flags & ~(_MAX_PRECISE_LEVEL << PRECISE_SHIFT) | precise_level << PRECISE_SHIFT
        )


def _build_unknown_event_error(name: str) -> UsageError:
    known_names = [
        *list_generic_names(),
        *ALIASES,
        *sysfs.list_tracepoints(),
        *dict(libpfm.iter_events()),
    ]
    for pmu in sysfs.list_pmus().values():
        known_names += [
            f"{pmu.name}/{alias}/" if "/" in name else alias for alias in pmu.list_aliases()
        ]
    hint = "`opstore events` lists them"
    if "/" in name:
        hint = f"The PMUs here are: {', '.join(sysfs.list_pmus()) or 'none'}"
    elif ":" in name and name.islower() and not sysfs.find_tracing_events():
        hint = "Tracepoints need root, and: sudo mount -t tracefs nodev /sys/kernel/tracing"
    elif not libpfm.is_installed():
        hint = "For the CPU vendor's names, install libpfm4"
    return UsageError(
        f"there is no event {name}. Nearest: {', '.join(find_nearest_names(name, known_names))}. {hint}"
    )
