"""Parse the lines of an SOP that are markup: tools, outputs, Next lines, loops and rules."""

import re
from collections.abc import Collection, Iterator
from typing import cast

from sopeval.core.records import RuleKind
from sopeval.core.values import normalize_name, number
from sopeval.sop.conditions import ORDERS, AnyOf, Comparison, Conditions, Operand, ordinal
from sopeval.sop.model import Branch, Kind, Line, Loop, Output, Rule, ToolUse

MOST_REPEATS = 1000
_LONGEST_LINE = 2000
_DEEPEST = 20

_MARKS = r"(?P<marks>\s*\((?:optional|repeatable)(?:, ?(?:optional|repeatable))?\))?"
_TOOL = re.compile(rf"`[^`]+`{_MARKS}", re.IGNORECASE)
_EITHER = re.compile(rf"`[^`]+`(?:,? or `[^`]+`)*{_MARKS}", re.IGNORECASE)
_OUTPUT = re.compile(r"`([^`]+)`\s*\(((?:[^()]|\([^()]*\))*)\)\s*:?(.*)")
_SOURCE = re.compile(r"from\s+`([^`]+)`", re.IGNORECASE)
_PLAIN_KINDS = ("text", "number", "yes/no", "list")
_KIND_WORDINGS = {
    **dict.fromkeys(("string", "date", "time"), "text"),
    **dict.fromkeys(("integer", "decimal"), "number"),
    **dict.fromkeys(("boolean", "true/false", "yes or no"), "yes/no"),
}

# Language 1's Next lines.
_VALUE = r"(?:`([^`]*)`|([^\s,`]+))"
_TEST = rf"`([^`]+)` (is not|is below|is above|is at least|is at most|is) {_VALUE}"
_SETTING = rf"`([^`]+)` ?= ?{_VALUE}"
_SETTINGS = rf"(?P<settings>{_SETTING}(?:(?:,| and|, and) {_SETTING})*)"
_BRANCH = re.compile(
    rf"(?:if (?P<tests>{_TEST}(?: and {_TEST})*),? (?:then )?|otherwise,? )?"
    rf"(?:go to step (?P<target>[0-9]{{1,6}})|finish(?: with {_SETTINGS})?)",
    re.IGNORECASE,
)

# Language 2's conditions: each test, and the other ways to word it.
_WORDINGS = {
    "is": "equals|is equal to|is the same as|=|==",
    "is not": "isn't|does not equal|is not equal to|differs from|!=",
    "is below": "is less than|is lower than|is under|is before|is earlier than|<",
    "is above": "is more than|is greater than|is higher than|is over|exceeds|is after|is later than|>",
    "is at least": "is no less than|is not less than|is not below|is on or after"
    "|is greater than or equal to|>=",
    "is at most": "is no more than|is not more than|is not above|is on or before|is less than or equal to|<=",
    "is one of": "is any of|is either|is in",
    "is not one of": "is none of|is not in",
    "contains": "includes",
    "does not contain": "does not include|doesn't contain",
    "is missing": "is absent|is blank|is not set|is not given|is not present|is not provided",
    "is not missing": "is present|is set|is given|is provided|is not blank",
    "is empty": "is empty",
    "is not empty": "is not empty",
    "failed": "fails|has failed",
    "did not fail": "succeeded|succeeds|has succeeded",
}
_OPERATORS = {words: test for test, others in _WORDINGS.items() for words in (test, *others.split("|"))}
_UNARY = ("is missing", "is not missing", "is empty", "is not empty", "failed", "did not fail")
_OPERATOR = "|".join(map(re.escape, sorted(_OPERATORS, key=len, reverse=True)))
_SUBJECT = re.compile(rf"`([^`]+)` ({_OPERATOR})(?![\w=]):? ?", re.IGNORECASE)
_OPERAND = re.compile(r"""`([^`]*)`|["“]([^"”]*)["”]|(?!(?:and|or|not|then)\b)([^\s,`()]+)""", re.IGNORECASE)
_NEXT_OPERAND = re.compile(rf"(?:,? or |, )(?!`[^`]+` (?:{_OPERATOR})(?!\w)|\(|or |and )", re.IGNORECASE)
# After `or`, these words are a test of their own, as in "is `5` or more".
_NO_OPERAND = re.compile(
    r"(?:more|less|fewer|higher|lower|greater|above|below|over|under|later|earlier|missing|empty|blank|absent)\b",
    re.IGNORECASE,
)
_AND, _OR = (re.compile(rf",? {word} ", re.IGNORECASE) for word in ("and", "or"))
_FIELD = re.compile(r"[A-Za-z_][\w-]*(?:\.[^.\s@/][^.@/]*)+")

# Language 2's Next lines, loops and rules.
_COUNTS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_TIMES = rf"(?:(?P<once>once|twice)|`?(?P<count>[0-9]{{1,9}}|{'|'.join(_COUNTS)})`? (?:more )?times?)"
_AT_MOST = rf"(?:at most|up to|no more than) {_TIMES}"
_LOOPING_BRANCH = re.compile(
    r"(?:(?:(?:otherwise|else),? )?(?:if|when) (?P<tests>.+?)[,:]? (?:then )?|(?:otherwise|else)[,:]? )?(?:"
    r"(?P<leaves>(?:leave|exit|stop) the loop,? and )?"
    r"(?:(?:(?:go|go back|go on|return|skip|jump|continue|proceed) to|repeat(?: from)?)"
    r" step `?(?P<target>[0-9]{1,6})`?"
    rf"|(?P<again>(?:repeat|retry)(?: this step| the step)?))(?:,? \(?{_AT_MOST}\)?)?"
    r"|(?P<onward>(?:go|go on|move on|skip|continue) (?:to|with) the next (?:item|`[^`]+`))"
    rf"|(?:finish|stop|end)(?: with {_SETTINGS})?)",
    re.IGNORECASE,
)
_LOOP = re.compile(
    r"`?(?P<item>[\w -]+?)`? (?:in|of) `?(?P<source>[\w -]+?)`?"
    r"(?:,? \(?(?:do |repeat )?(?:this step|steps? (?P<first>[0-9]{1,6})"
    r"(?:(?: to | through | and | ?[-\u2013] ?)(?:step )?(?P<last>[0-9]{1,6}))?)\)?)?",
    re.IGNORECASE,
)
_CALLED = "(?:called|used|run|invoked|executed)"
REASON = r",? (?:because|since|so that) [^`]*$"
"""The end of a rule that only says why it holds."""
# A rule is first put in plain words, so that few patterns need to follow.
_PLAINER = [
    (re.compile(pattern, re.IGNORECASE), plain)
    for pattern, plain in (
        (REASON, ""),
        (r"(?:\bthe )?(?:\btool )?`([\w.-]+)(?:\(\))?`(?: tool\b)?", r"`\1`"),
        (rf"^(`[^`]+`) (?:must|may|shall) (not |never |only |always )?be {_CALLED}", r"\2call \1"),
        (r"(^|, )(?:(?:you|the agent) )?(?:must|may|shall) ", r"\1"),
        (r"^(?:do not|don't|not|never)(?: ever)? ", "never "),
        (r"\b(?:use|run|invoke|execute) (?=`)", "call "),
        (r"\b(?:(?:always|first|also) )+(?=call)", ""),
        (
            r"\b(before|after|without) (?:(?:first )?calling|using|you call"
            r"|(?:every|each|any)(?: call to)?) ",
            r"\1 ",
        ),
        (r"^only call (`[^`]+`) ", r"call \1 only "),
        (r"^(call `[^`]+`) (?:only (once|twice)|(once|twice) only)", r"\1 at most \2\3"),
        (r"` first$", "`"),
        (r", not counting a call that failed$", ""),
    )
]
_TARGET = r"`(?P<tool>[^`]+)`"
_OTHERS = r"(?:either )?(?P<others>`[^`]+`(?:(?:,? or |, )`[^`]+`)*)"
_NAMES = r"(?P<same>`[^`]+`(?:(?:,? and |, )(?:the same )?`[^`]+`)*)"
_SAME = rf"(?:,? (?:with|for|on) the same {_NAMES})?"
_PER = rf"(?: (?:for each|for the same|per) {_NAMES}| per conversation)?"
_RULES = [
    (kind, re.compile(pattern, re.IGNORECASE))
    for kind, pattern in (
        ("before", rf"before {_TARGET},? call {_OTHERS}{_SAME}"),
        ("before", rf"call {_OTHERS}{_SAME},? before {_TARGET}"),
        ("before", rf"call {_OTHERS} before {_TARGET}{_SAME}"),
        ("before", rf"call {_TARGET} only after {_OTHERS}{_SAME}"),
        ("before", rf"never call {_TARGET} (?:before|without) {_OTHERS}{_SAME}"),
        ("after", rf"after {_TARGET},? call {_OTHERS}{_SAME}"),
        ("after", rf"call {_OTHERS}{_SAME},? after {_TARGET}"),
        ("after", rf"call {_OTHERS} after {_TARGET}{_SAME}"),
        ("never", r"never call (?P<tools>`[^`]+`(?:(?:,? n?or |, )`[^`]+`)*)"),
        ("at_most", rf"call {_TARGET} {_AT_MOST}{_PER}"),
        ("at_most", rf"never call {_TARGET} more than {_TIMES}{_PER}"),
        ("only_if", rf"call {_TARGET},? only (?:if|when) (?P<tests>.+)"),
        ("only_if", rf"never call {_TARGET},? unless (?P<tests>.+)"),
    )
]
_LIKE_A_RULE = re.compile(
    r"\b(?:call|use|run|invoke)(?:s|ing)? (?:to )?(?:`|\w+_\w)|^(?:before|after|never) (?:`|\w+_\w)"
    r"|` (?:only|at most|requires|is (?:forbidden|prohibited|not allowed))\b|\bbe called\b|^never call \S+$",
    re.IGNORECASE,
)


class SopSyntaxError(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(line, problem)
        self.line = line
        self.problem = problem


def read_tools(item: Line, language: int) -> Iterator[ToolUse]:
    """Parse a Tools line. In language 2, tools joined by `or` are one use."""
    text = item.text if language == 1 else _plain_tools(item)
    for match in (_TOOL if language == 1 else _EITHER).finditer(text):
        name, *others = _quoted(match[0])
        marks = (match["marks"] or "").casefold()
        yield ToolUse(name, "optional" in marks, item.number, tuple(others), "repeatable" in marks)


def _plain_tools(item: Line) -> str:
    """Return a Tools line with `or` between alternatives. Refuse one that would lose a tool or an `or`."""
    text = re.sub(r"(?i)`(?: ?/ ?|,? (?:or|or else) )`", "` or `", _bare(item))
    if re.match(r"(?i)(?:either|one of|any of):? ", text):
        text = text.replace("`, `", "` or `")
    rest = re.sub(r"\([^)]*\)", "", _EITHER.sub("#", text))
    if re.search(r"(?i)\bor\b[^#]*#|^\W*\w+_\w+\W*(?:$|,)", rest):
        raise SopSyntaxError(
            item.number, "cannot read these tools. Write them like: `a`, `b`; or: `a` or `b`"
        )
    return text


def read_output(item: Line, language: int) -> Output | None:
    """Parse a declared output. Return None for free prose, which is legal and unchecked."""
    if not (match := _OUTPUT.match(item.text)):
        return None
    kind, *traits = (
        part.strip() for part in (match[2] if language == 1 else _plain_type(match[2])).split(";")
    )
    kinds = _PLAIN_KINDS if language == 1 else (*_PLAIN_KINDS, "set")
    labels: tuple[str, ...] = ()
    if kind.casefold().startswith("one of:"):
        labels = tuple(label for part in kind[len("one of:") :].split(",") if (label := part.strip(" `")))
        kind = "one of"
    elif kind.casefold() not in kinds:
        if not traits and (language == 1 or " " in kind):
            return None
        raise SopSyntaxError(item.number, f"{kind!r} is no type. Use {', '.join(kinds)} or `one of:`")
    tool, path, is_answer = None, [], False
    for trait in traits:
        if source := _SOURCE.fullmatch(trait):
            tool, *path = source[1].split(".")
        elif trait.casefold() == "answer":
            is_answer = True
        else:
            raise SopSyntaxError(
                item.number, f"cannot read {trait!r}. After the type, write from `tool` or answer"
            )
    description = match[3].strip()
    return Output(
        match[1], cast(Kind, kind.casefold()), labels, tool, tuple(path), is_answer, description, item.number
    )


def _plain_type(written: str) -> str:
    """Return what stands in an output's brackets, with language 1's names and separators."""
    written = re.sub(r"(?i)^one of:? *", "one of: ", re.sub(r"(?i), *(?=from `)", "; ", written.strip()))
    written = (
        written if re.fullmatch("one of[^;]*", written) else re.sub(r"(?i), *(?=answer\b)", "; ", written)
    )
    kind, separator, traits = written.partition(";")
    plain = re.sub(r"^(list|set) of \w+$", r"\1", kind.strip().casefold())
    return _KIND_WORDINGS.get(plain, plain if plain in ("list", "set") else kind) + separator + traits


def read_branch(item: Line, language: int, step: int, outputs: Collection[str] = ()) -> Branch:
    """Parse a Next line of the step with this number. `outputs` has the SOP's normalized output names."""
    pattern, text = (
        (_BRANCH, item.text.removesuffix(".")) if language == 1 else (_LOOPING_BRANCH, _bare(item))
    )
    if not (match := pattern.fullmatch(text)):
        raise SopSyntaxError(
            item.number,
            "cannot read this Next line. Write it like: If `status` is `unpaid`, go to step 4; "
            "or: If `score` is at least `70`, finish with `decision` = `reject`"
            + ("" if language == 1 else "; or: If `get_health` failed, repeat this step, at most `3` times"),
        )
    settings = tuple(
        (name, quoted or bare) for name, quoted, bare in re.findall(_SETTING, match["settings"] or "")
    )
    target = int(match["target"]) if match["target"] else None
    if language == 1:
        return Branch(tuple(_language_1_tests(match["tests"] or "", item)), target, settings, item.number)
    conditions = _ConditionReader(match["tests"], item.number, outputs).read() if match["tests"] else ()
    target, limit = step if match["again"] else target, _count(match, item)
    if (limit is None) == (target is not None and target <= step):
        fix = "Add a bound, as in: at most `3` times" if limit is None else "Take the bound out"
        raise SopSyntaxError(item.number, f"a line has a bound if, and only if, it goes back. {fix}")
    settings = tuple((name, value.strip('"“”')) for name, value in settings)
    return Branch(
        conditions,
        target,
        settings,
        item.number,
        limit,
        next_item=bool(match["onward"]),
        leaves_loop=bool(match["leaves"]),
    )


def read_loop(item: Line, step: int) -> Loop:
    if not (match := _LOOP.fullmatch(_bare(item))):
        example = f"**For each:** `node` in `nodes`, steps {step} to {step + 1}"
        raise SopSyntaxError(item.number, f"cannot read this loop. Write it like: {example}")
    first, last = int(match["first"] or step), int(match["last"] or match["first"] or step)
    if first != step or last < first:
        raise SopSyntaxError(
            item.number, f"a loop runs from its own step to a later one. Start it at step {step}"
        )
    return Loop(match["item"], match["source"], first, last, item.number)


def read_rules(item: Line, outputs: Collection[str] = ()) -> list[Rule]:
    """Parse a bullet under Rules. Return no rule for prose."""
    text = _bare(item)
    for wording, plain in _PLAINER:
        text = wording.sub(plain, text)
    for kind, pattern in _RULES:
        if match := pattern.fullmatch(text):
            parts = match.groupdict()
            others = parts.get("others") or ""
            if ", " in others and " or " not in others:
                break  # a list with no `or` may mean all of them
            reader = _ConditionReader(parts.get("tests") or "", item.number, outputs, has_fields=True)
            return [
                Rule(
                    kind=cast(RuleKind, kind),
                    tool=tool,
                    text=item.text,
                    line=item.number,
                    others=tuple(_quoted(others)),
                    same=tuple(_quoted(parts.get("same") or "")),
                    limit=_count(match, item) or 0,
                    conditions=reader.read() if kind == "only_if" else (),
                )
                for tool in _quoted(parts.get("tools") or "") or [match["tool"]]
            ]
    if _LIKE_A_RULE.search(text):
        raise SopSyntaxError(
            item.number,
            "cannot read this rule. Write it like: Before `a`, call `b` with the same `id`; "
            "After `a`, call `b`; Never call `a`; Call `a` at most once for each `id`; "
            "or: Call `a` only if `b.status` is `paid`",
        )
    return []


def _language_1_tests(text: str, item: Line) -> Iterator[Comparison]:
    for name, written, quoted, bare in re.findall(_TEST, text, re.IGNORECASE):
        test = Comparison(name, written.casefold(), (Operand(quoted or bare),))
        if test.is_ordering and number(test.value) is None:
            raise SopSyntaxError(
                item.number,
                f"`{test.operator}` needs a number, not {test.value!r}. "
                "Write one, or put `language: 2` in the front matter to compare with a name or a date",
            )
        yield test


class _ConditionReader:
    """Reads tests joined by `and`, `or` and brackets. `and` binds tighter."""

    def __init__(self, text: str, line: int, outputs: Collection[str], has_fields: bool = False) -> None:
        self._text, self._line, self._outputs, self._has_fields = text, line, outputs, has_fields
        self._at = 0

    def read(self) -> Conditions:
        conditions = self._any(0)
        if self._at < len(self._text):
            raise self._stuck()
        return conditions

    def _any(self, depth: int) -> Conditions:
        options = [self._all(depth)]
        while self._take(_OR):
            options.append(self._all(depth))
        return options[0] if len(options) == 1 else (AnyOf(tuple(options)),)

    def _all(self, depth: int) -> Conditions:
        parts = self._one(depth)
        while self._take(_AND):
            parts += self._one(depth)
        return parts

    def _one(self, depth: int) -> Conditions:
        if depth < _DEEPEST and self._take(re.compile(r"\( ?")):
            inner = self._any(depth + 1)
            self._need(re.compile(r" ?\)"))
            return inner
        subject = self._need(_SUBJECT)
        test = _OPERATORS[subject[2].casefold()]
        operands: list[Operand] = []
        if test in _UNARY:
            self._at = subject.end(2)
            return (Comparison(subject[1], test, ()),)
        while not operands or (test in ("is", "is one of", "is not one of") and self._take(_NEXT_OPERAND)):
            if _NO_OPERAND.match(self._text, self._at) and (operands or test == "is one of"):
                raise self._stuck()
            operands.append(self._operand(*self._need(_OPERAND).groups()))
        if subject[2].casefold() in ("is in", "is not in") and self._text[self._at - 1] not in '`"”':
            raise self._stuck()  # as in: is in progress
        text, kind = operands[0]
        is_spelled = kind == "literal" or text[:1] in "$€£0123456789"
        if test in ORDERS and is_spelled and ordinal(text) is None:
            raise SopSyntaxError(
                self._line,
                f"`{test}` needs a plain number or an ISO date, not {text!r}. Write it like 1200.5",
            )
        return (
            Comparison(subject[1], "is one of" if operands[1:] and test == "is" else test, tuple(operands)),
        )

    def _operand(self, ticked: str | None, quoted: str | None, bare: str | None) -> Operand:
        if ticked is None or ordinal(ticked) is not None:
            return Operand(ticked or quoted or bare or "")
        if forced := re.fullmatch(r'["“](.*)["”]', ticked):
            return Operand(forced[1])
        is_name = normalize_name(ticked) in self._outputs or (self._has_fields and _FIELD.fullmatch(ticked))
        return Operand(ticked, "name" if is_name else "word")

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._text, self._at):
            self._at = match.end()
        return match

    def _need(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if not (match := self._take(pattern)):
            raise self._stuck()
        return match

    def _stuck(self) -> SopSyntaxError:
        place = repr(rest[:40]) if (rest := self._text[self._at :].strip()) else "its end"
        return SopSyntaxError(
            self._line,
            f"cannot read this condition at {place}. Write it like: `tier` is one of `gold`, `silver` "
            "or (`amount` is below `50` and `coupon` is missing)",
        )


def _bare(item: Line) -> str:
    """Return a line without emphasis or its full stop."""
    if len(item.text) > _LONGEST_LINE:
        raise SopSyntaxError(item.number, f"this line is over {_LONGEST_LINE:,} characters. Split it")
    return re.sub(r"(`[^`]*`)|\*\*", r"\1", item.text).replace("\u2019", "'").rstrip(".;")


def _quoted(text: str) -> list[str]:
    return re.findall(r"`([^`]+)`", text)


def _count(match: re.Match[str], item: Line) -> int | None:
    parts = match.groupdict()
    if not (word := (parts.get("once") or parts.get("count") or "").casefold()):
        return None
    count = int(word) if word.isdigit() else {"once": 1, "twice": 2}.get(word) or _COUNTS.index(word)
    if count > MOST_REPEATS:
        raise SopSyntaxError(item.number, f"the bound is over {MOST_REPEATS:,}. Lower it")
    return count
