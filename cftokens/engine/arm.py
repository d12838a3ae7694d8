"""An arm is a model and its settings. It turns a request into a row, and the finished row into a trace."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import llguidance

from cftokens.backends.protocol import Model, Reply, Tokens
from cftokens.base.errors import InputError, warn
from cftokens.base.spelling import flag
from cftokens.base.versions import versions
from cftokens.engine.conversation import next_prompt, turn_seed
from cftokens.engine.drafts.lookup import FactualDraft
from cftokens.engine.drafts.sampled import make_draft
from cftokens.engine.processors.batch import processors_for
from cftokens.engine.processors.masks import Masks
from cftokens.engine.row import Row
from cftokens.engine.text import Ending, Writer
from cftokens.options.settings import Settings
from cftokens.records.trace import FORMAT, NOISE_VERSION, Step, Trace
from cftokens.sampling.coupling import Coupling, coupling_named
from cftokens.sampling.race import Sampler
from cftokens.text import replies
from cftokens.text.chat_template import uses_template
from cftokens.text.joint_vocabulary import JointVocabulary
from cftokens.text.prompt import Prompt

#: Enough losers that the other text's token is usually among them.
RIVALS = 9


class Arm:
    def __init__(
        self,
        model: Model,
        settings: Settings,
        draft: Model | str | None = None,
        joint: JointVocabulary | None = None,
        rivals: int = RIVALS,
    ) -> None:
        settings = replace(settings, coupling=model.info.coupling_for(settings.coupling))
        self.model = model.for_coupling(settings.coupling)
        self.settings = settings
        self.sampler = Sampler(model.columns, settings, rivals)
        self.fresh_noise = coupling_named(settings.coupling).source(model.columns, joint, model.info.device)
        self.draft = make_draft(draft, model, settings) if draft else None
        self.draft_info = draft.info if isinstance(draft, Model) else None
        #: Whether rows note what `step` noise would pick, which spares an evaluation a pass for its flip rate.
        self.notes_step_picks = False
        self.joint_fingerprint = joint.fingerprint if joint else None
        for marker in model.table.markers.values():
            if any(marker in stop for stop in settings.stop):
                warn(f"{marker} is a special token of {model.info.label}. It adds no text, so --stop will not see it.")

    def request(self, prompt: Prompt, seed: int | None = None) -> "Request":
        return Request(self, prompt, self.model.encode(prompt), self.settings.seed if seed is None else seed)


@dataclass(frozen=True)
class Request:
    """One text to generate."""

    arm: Arm
    prompt: Prompt
    prompt_ids: Tokens
    seed: int
    #: The tokens that the text must begin with, each with its noise index, and how many characters of them show.
    forced: Sequence[tuple[int, int]] = ()
    forced_length: int = 0
    #: The noise index of the first sampled token.
    start: int = 0
    origin: Trace | None = None
    #: The noise inherited from `origin`.
    inherited: Coupling | None = None
    #: The tokens that are likely to come, by noise index.
    expected: Mapping[int, int] = field(default_factory=dict)
    #: In a run: which prompt, and which of its samples.
    id: str | int | None = None
    sample: int | None = None
    #: In a conversation: the turns so far, and the user's messages to come.
    earlier: tuple[Trace, ...] = ()
    later: tuple[str, ...] = ()
    changes: tuple[str, ...] = ()
    #: For a server that gives whole replies: what else a program asked of it.
    parameters: Mapping[str, Any] = field(default_factory=dict)

    @property
    def limit(self) -> int:
        """The most tokens that the text may have, if the model has room for them."""
        return self.arm.settings.limit_for(uses_template(self.arm.model.table, self.prompt))

    def next_turn(self, trace: Trace) -> "Request":
        earlier = (*self.earlier, replace(trace, earlier=(), id=None, sample=None))
        prompt = next_prompt(trace, self.later[0], self.arm.model.table)
        request = self.arm.request(prompt, turn_seed(earlier[0].seed, len(earlier)))
        return replace(request, id=self.id, sample=self.sample, earlier=earlier, later=self.later[1:])

    def noise(self) -> Coupling:
        return self.inherited.onto(self.arm.model.columns.keys) if self.inherited else self.arm.fresh_noise(self.seed)

    def ending(self) -> Ending:
        model, settings = self.arm.model, self.arm.settings
        writer = self.writer()
        writer.write([Step(token, "", index, None, None, None, None) for token, index in self.forced])
        # Forced text is whole. Only a factual's own stop string, which does not show, can end a text inside it.
        unstoppable = len(self.forced)
        if len(writer.text) > self.forced_length:
            unstoppable -= 1
        room, strips = model.room(self.prompt_ids), model.strips_space(self.prompt)
        return Ending(model.table, settings.stop, unstoppable, strips, self.limit, room, writer.opening)

    def writer(self) -> Writer:
        model, prefill = self.arm.model, self.prompt.prefill
        opening = replies.opening_of(model.table.shown(self.prompt_ids[-len(prefill.encode()) - 16 :]), prefill)
        stops = self.arm.settings.stop
        strips_space = model.strips_space(self.prompt)
        return Writer(model.table, stops, strips_space, self.forced_length, opening, self.prompt.tools)

    def check_allowed(self, tokens: Tokens, what: str) -> None:
        """Refuse a given beginning of the text that the constraint forbids."""
        constraint = self.arm.settings.constraint
        step = self._first_forbidden(tokens)
        if constraint and step is not None:
            token = self.arm.model.table.label(tokens[step])
            raise InputError(
                f"{what} does not fit {flag(constraint.option)}, which forbids {token!r} at step {step}."
                " Change the text, or drop the constraint."
            )

    def _first_forbidden(self, tokens: Tokens) -> int | None:
        constraint = self.arm.settings.constraint
        if not (constraint and tokens):
            return None
        return Masks(self.arm.model, constraint, self.prompt, self.prompt_ids).first_forbidden(tokens)

    def _is_incomplete(self, steps: list[Step], reason: str, parsed: replies.Parsed) -> bool:
        """Whether the text ended before its reply fitted the constraint."""
        constraint = self.arm.settings.constraint
        if constraint is None:
            return False
        if reason == "stop":  # it is valid, unless the vocabulary could not spell what had to come next
            is_forbidden = self._first_forbidden([step.token_id for step in steps]) is not None
            return is_forbidden or not constraint.fits_one_of(parsed.reply)
        return parsed.is_thinking or not constraint.fits(parsed.reply)

    @property
    def decoder(self) -> str:
        """The module in `decoders/` that writes it."""
        return "speculative" if self.arm.draft or self._drafts_from_factual else self.arm.settings.decoder

    @property
    def _drafts_from_factual(self) -> bool:
        return bool(self.expected) and self.arm.settings.decoder == "plain" and self.arm.model.may_guess

    def row(self) -> Row:
        arm = self.arm
        ending = self.ending()
        return Row(
            model=arm.model,
            sampler=arm.sampler,
            coupling=self.noise(),
            prompt=self.prompt,
            prompt_ids=self.prompt_ids,
            ending=ending,
            limit=min(ending.max_new_tokens, ending.room),
            forced=self.forced,
            start=self.start,
            decoder=self.decoder,
            draft=FactualDraft(self.expected) if self._drafts_from_factual else arm.draft,
            processors=processors_for(arm.model, arm.settings, self.prompt_ids, self.prompt),
            step_picks=[] if arm.notes_step_picks else None,
            parameters=self.parameters,
        )

    def trace(self, steps: list[Step], reason: str, stats: dict[str, Any], writer: Writer | None = None) -> Trace:
        writer = writer or self.writer()
        writer.write(steps)
        writer.close(reason)
        parsed = writer.parsed()
        if writer.stop and len(self.arm.settings.stop) > 1:
            stats = stats | {"stop": writer.stop}
        if writer.opens_in_thought:
            stats = stats | {"opens_in_thought": True}
        if self._is_incomplete(steps, reason, parsed):
            stats = stats | {"incomplete": True}
        tool_calls = self.prompt.tool_calls_in(parsed, self.seed)
        return self._trace(writer.text, writer.steps, parsed, tool_calls, reason, stats)

    def trace_of_reply(self, reply: Reply, stats: dict[str, Any]) -> Trace:
        """The calls are those that the server found. Their ids are ours, which repeat with the seed."""
        constraint = self.arm.settings.constraint
        if constraint and reply.finish_reason == "stop" and not (reply.calls or constraint.fits(reply.parsed.reply)):
            warn(f"{self.arm.model.info.label} did not keep to the schema. Its replies stand as it gave them.")
        tool_calls = self.prompt.with_ids(reply.calls, self.seed)
        return self._trace(reply.text, reply.steps, reply.parsed, tool_calls, reply.finish_reason, stats | reply.stats)

    def _trace(
        self,
        text: str,
        steps: list[Step],
        parsed: replies.Parsed,
        tool_calls: list[dict[str, Any]],
        reason: str,
        stats: dict[str, Any],
    ) -> Trace:
        libraries = dict(versions())
        if self.arm.settings.constraint:
            libraries["llguidance"] = llguidance.__version__
        return Trace(
            format=FORMAT,
            text=text,
            finish_reason=reason,
            seed=self.seed,
            model=self.arm.model.info,
            prompt=self.prompt,
            settings=replace(self.arm.settings, seed=self.seed, max_new_tokens=self.limit),
            noise_version=NOISE_VERSION,
            versions=libraries,
            stats=stats,
            prompt_token_ids=list(self.prompt_ids),
            token_ids=[step.token_id for step in steps],
            steps=steps,
            start=self.start,
            origin=self.origin,
            joint_vocabulary=self.arm.joint_fingerprint,
            draft=self.arm.draft_info,
            id=self.id,
            sample=self.sample,
            reasoning=parsed.reasoning,
            reply=parsed.reply,
            tool_calls=tool_calls,
            earlier=self.earlier,
            changes=self.changes,
        )


def stats_of(row: Row) -> dict[str, Any]:
    stats = {"seconds": round(time.perf_counter() - row.started, 4), **row.stats}
    if row.step_picks:
        stats["step_picks"] = row.step_picks
    if "rounds" in stats:
        stats["tokens_per_round"] = round(sum(not step.forced for step in row.steps) / stats["rounds"], 3)
    return stats
