"""Decides whether one more proposal of a draft model pays, from what has been measured so far."""

LEARNING_RATE = 0.05
CONFIDENCE_LEVELS = 8
# Until steps of several sizes have been timed, each further token is taken to add this share.
USUAL_TOKEN_SHARE = 0.1
# While drafting does not pay, it is tried again after so many steps, in case the text has changed.
STEPS_BETWEEN_TRIALS = 24


class Average:
    """Of recent values."""

    def __init__(self, value: float = 0.0, weight: float = 0.0) -> None:
        self.value, self._weight = value, weight

    def add(self, value: float) -> None:
        self._weight = self._weight * (1 - LEARNING_RATE) + 1
        self.value += (value - self.value) / self._weight


class Chances:
    """How often the large model has agreed with the small one, by how sure that was."""

    def __init__(self) -> None:
        middles = ((level + 0.5) / CONFIDENCE_LEVELS for level in range(CONFIDENCE_LEVELS))
        self._by_level = [Average(0.2 + 0.75 * middle, weight=4) for middle in middles]
        self.overall = Average(0.65, weight=8)

    def at(self, confidence: float) -> Average:
        return self._by_level[min(int(confidence * CONFIDENCE_LEVELS), CONFIDENCE_LEVELS - 1)]

    def learn(self, confidence: float, was_right: bool) -> None:
        self.at(confidence).add(was_right)
        self.overall.add(was_right)


class Costs:
    """A right proposal saves the time that a token now takes. Any proposal costs a step of the
    small model, and a wider step of the large one."""

    def __init__(self) -> None:
        self._proposal_s = Average()
        self._size, self._size_squared = Average(), Average()  # of a step, in tokens
        self._step_s, self._size_times_step_s = Average(), Average()
        self._whole_s, self._generated = Average(), Average()  # of a step with its drafting
        self._steps_to_trial = self._proposals = 0

    def add_proposal(self, seconds: float | None) -> None:
        """One that came with reading a prompt has no time of its own."""
        self._proposals += 1
        if seconds is not None:
            self._proposal_s.add(seconds)

    def learn(self, size: int, step_s: float, generated: int) -> None:
        self._size.add(size)
        self._size_squared.add(size**2)
        self._step_s.add(step_s)
        self._size_times_step_s.add(size * step_s)
        self._whole_s.add(step_s + self._proposals * self._proposal_s.value)
        self._proposals = 0
        self._generated.add(generated)
        self._steps_to_trial -= 1

    def should_start(self, chance: float) -> bool:
        if wanted := self._steps_to_trial <= 0 or self.pays_to_propose(chance):
            self._steps_to_trial = STEPS_BETWEEN_TRIALS
        return wanted

    def pays_to_propose(self, chance: float) -> bool:
        """`chance` is that of being right in this proposal and in all before it."""
        return chance * self._token_s >= self._proposal_s.value + self._widening_s

    def pays_to_check(self, chance: float) -> bool:
        return chance * self._token_s >= self._widening_s

    @property
    def _token_s(self) -> float:
        return self._whole_s.value / max(self._generated.value, 1)

    @property
    def _widening_s(self) -> float:
        """The slope of a step's time over its size, drawn towards the usual one."""
        size, step_s = self._size.value, self._step_s.value
        covariance = self._size_times_step_s.value - size * step_s
        variance = self._size_squared.value - size**2
        usual = step_s / (1 / USUAL_TOKEN_SHARE + size - 1)
        return max(0.0, (covariance + usual) / (variance + 1))
