"""`QueryExecution`: the only mutable state of a query, which lasts for one report or export."""

lazy from collections.abc import Sequence

from opstore.errors import NoMatchError
from opstore.query.diagnostics import Diagnostics
lazy from opstore.model.image import Image
lazy from opstore.query.debuginfo import ImageDebugInfo
lazy from opstore.query.profile import Profile
lazy from opstore.store.session import Session

_MAX_OPEN_IMAGES = 64


class QueryExecution:
    """The diagnostics and open debug files of one request on `profile`.

    Create one for each request and discard it afterwards, so that no request affects the next.
    With `parent`, this is one part of that request and shares its state.
    """

    __slots__ = ("_debug_infos", "_is_partial", "diagnostics", "profile")

    def __init__(self, profile: Profile, parent: QueryExecution | None = None) -> None:
        self.profile = profile
        self.diagnostics: Diagnostics = parent.diagnostics if parent else Diagnostics()
        self._debug_infos: dict[tuple[str, str], ImageDebugInfo] = (
            parent._debug_infos if parent else {}
        )
        self._is_partial = parent is not None

    def restrict_to_session(self, session: Session) -> QueryExecution:
        """Return the part of this execution that reads only `session`.

        A part does not check patterns: call `check_patterns_matched` after reading all parts.
        """
        return QueryExecution(self.profile._replace(sessions=(session,)), self)

    def list_warnings(self) -> list[str]:
        """Return the distinct warnings of the profile and of this execution so far."""
        return list(dict.fromkeys([*self.profile.warnings, *self.diagnostics.warnings]))

    def get_debug_info(self, session: Session, image: Image) -> ImageDebugInfo:
        """Return the binary and debug information of `image`, shared within this execution."""
        if image.kind == "jit":  # It has no files to share, and its lines differ between segments.
            return ImageDebugInfo(self.profile.selection, session, image, self.diagnostics)
        if (key := (image.name, image.key)) not in self._debug_infos:
            if len(self._debug_infos) >= _MAX_OPEN_IMAGES:
                self._debug_infos.clear()
            self._debug_infos[key] = ImageDebugInfo(
                self.profile.selection, session, image, self.diagnostics
            )
        return self._debug_infos[key]

    def match_frames(self, symbols: set[str]) -> dict[str, set[str]]:
        """Match the stack filter against one block's `symbols`, and record what matched."""
        images, diagnostics = self.profile.image_names, self.diagnostics
        matches = self.profile.stack_filter.match_frames(symbols, images)
        diagnostics.matched_patterns.update(pattern for pattern in matches if matches[pattern])
        if not diagnostics.matched_patterns.issuperset(matches):
            diagnostics.frame_names.update(symbols, images)
        return matches

    def finish_scan(self) -> None:
        """Check the stack filter's patterns, unless other parts may still match them."""
        if not self._is_partial:
            check_patterns_matched([self])


def check_patterns_matched(executions: Sequence[QueryExecution]) -> None:
    """Raise `NoMatchError` for a stack filter pattern that matched in none of `executions`."""
    if any(each.profile.stack_filter.hide_native for each in executions) and not any(
        each.diagnostics.has_runtime_frames for each in executions
    ):
        raise NoMatchError(
            "--hide-native finds no Python, JavaScript or Java function in the selection. "
            "Record with `opstore record --runtime-symbols`."
        )
    unmatched = {pattern for each in executions for pattern in each.profile.stack_filter.patterns}
    unmatched.difference_update(*(each.diagnostics.matched_patterns for each in executions))
    if unmatched and (names := {n for each in executions for n in each.diagnostics.frame_names}):
        raise NoMatchError.from_candidates("symbol or image", min(unmatched), names)
