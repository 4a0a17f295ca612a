"""Every rule: a stable id, a level, what it catches and what to do. docs/rules.md is made from this."""

from enum import Enum
from typing import Literal

Level = Literal["breaking", "warning", "note"]

_MATCH = "Change the application to match, or ship a policy that fits it."
_RENAME = "Use the old name in the environment or the spec, or update the application."
_NOTHING = "Nothing."
_RETRAIN = "Look at both policies with `rlserve eval`. If the change is meant, set another threshold."
_WATCH = "Watch it with `rlserve eval --robot --video`, and read `rlserve inspect` against the training config."


class Rule(Enum):
    """A compatibility rule. An id is never reused or given another meaning."""

    def __init__(self, level: Level, purpose: str, fix: str) -> None:
        self.level, self.purpose, self.fix = level, purpose, fix

    @property
    def waivable(self) -> bool:
        return self not in _UNWAIVABLE

    # The file itself.
    FILE_DAMAGED = "breaking", "The file is damaged, or is not a complete policy.", "Copy, export or adopt it again."
    FORMAT_UNSUPPORTED = "breaking", "This runtime does not read the file's format.", "Upgrade rlserve."
    GRAPH_MISMATCH = "breaking", "The graph is not what its manifest describes.", "Export it again."
    REPLAY_FAILED = "breaking", "The policy does not act here as it did at export.", "Export it again."
    DEVICE_UNSUPPORTED = "breaking", "The policy does not run on that device.", "Use another, or change the model."
    POLICY_UNTRAINED = "warning", "It was exported at step 0, before any training.", "Export a later checkpoint."

    # Checkpoints.
    CHECKPOINT_DAMAGED = "breaking", "The checkpoint is damaged or incomplete.", "Copy it again, or use an earlier one."
    CHECKPOINT_NOT_RESUMABLE = "breaking", "This trainer cannot resume it.", "Use the trainer that wrote it."
    CHECKPOINT_VERSION_DIFFERS = (
        "warning",
        "Another trainer release wrote the checkpoint.",
        "Compare returns after resuming, or use the release that wrote it.",
    )
    EXPORT_FAILED = "breaking", "The checkpoint cannot be exported.", "Use an earlier checkpoint."

    # Observations and actions.
    OBSERVATION_ADDED = "breaking", "The policy needs an observation that the caller does not send.", _MATCH
    OBSERVATION_REMOVED = "breaking", "The caller sends an observation that the policy refuses.", _MATCH
    OBSERVATION_RENAMED = "breaking", "An observation has another name.", _RENAME
    OBSERVATIONS_REORDERED = "breaking", "The observations are in another order.", _MATCH
    ACTION_ADDED = "breaking", "The policy gives an action that the caller does not apply.", _MATCH
    ACTION_REMOVED = "breaking", "The caller applies an action that the policy does not give.", _MATCH
    ACTION_RENAMED = "breaking", "An action has another name.", _RENAME
    ACTIONS_REORDERED = "breaking", "The actions are in another order.", _MATCH
    PATH_CHANGED = "breaking", "An entry is at another place in the dict or tuple.", _MATCH
    TENSOR_RENAMED = "breaking", "An entry's graph tensor has another name.", _RENAME
    KIND_CHANGED = "breaking", "An entry went from discrete to continuous, or back.", _MATCH
    SHAPE_CHANGED = "breaking", "An entry has another shape.", _MATCH
    DTYPE_CHANGED = "breaking", "An entry has another dtype.", _MATCH
    SIZES_CHANGED = "breaking", "A discrete entry has other branch sizes.", _MATCH
    START_CHANGED = "breaking", "A discrete entry counts from another number.", _MATCH
    OBSERVATION_CHOICES_ADDED = "note", "A discrete observation accepts more values.", _NOTHING
    ACTION_BOUNDS_WIDENED = (
        "breaking",
        "An action can go beyond the bounds that the caller expects.",
        "Make sure that the wider range is safe, then update the contract.",
    )
    ACTION_BOUNDS_NARROWED = "note", "An action stays within tighter bounds.", _NOTHING
    OBSERVATION_BOUNDS_NARROWED = (
        "warning",
        "The caller may send values that the policy was not trained for.",
        "Check the observation's units and range.",
    )
    OBSERVATION_BOUNDS_WIDENED = (
        "warning",
        "The policy was trained for a wider range, which may mean other units.",
        "Check the observation's units and range.",
    )
    LABELS_REORDERED = (
        "breaking",
        "The same elements are in another order.",
        "Reorder them in the application, or train in the order that it uses.",
    )
    LABELS_CHANGED = "breaking", "Elements have other labels, so may be other quantities.", _MATCH
    UNITS_CHANGED = "breaking", "Elements are in other units.", "Convert them, or train in the caller's units."
    SIGNAL_CHANGED = "breaking", "An entry is another of a robot's signals.", _MATCH
    KEY_MISSING = (
        "breaking",
        "The policy does not state something that the caller relies on.",
        "Export or adopt it with a spec that has this key.",
    )
    KEY_ADDED = "note", "The policy states something that the older one did not.", "Add it to the contract."
    MASK_REQUIRED = "breaking", "Acting without a mask is now an error.", "Pass a mask on every call."
    MASK_OPTIONAL = "note", "The mask may now be left out. It is still honoured.", _NOTHING
    DISTRIBUTION_CHANGED = (
        "warning",
        "A continuous action has another distribution.",
        "Check the code that reads its `params__` extra or sets a temperature.",
    )

    # Pre- and post-processing.
    PROCESSING_CHANGED = (
        "breaking",
        "The weights are the same but the processing differs, so one of the two policies is wrong.",
        "Export or adopt it with the processing that it was trained with. Waive this if the older one was wrong.",
    )
    PROCESSING_DIFFERS = (
        "warning",
        "Both the weights and the processing differ.",
        "Check that the spec is the one that these weights were trained with.",
    )
    PROCESSING_NOT_ACCEPTED = (
        "breaking",
        "The policy's processing is not what the contract states.",
        "Export or adopt it with that processing. If the new weights were trained with their own, update the contract.",
    )
    NAME_NOT_RECORDED = "note", "A file of release 0.1 does not name its model's tensors.", _NOTHING
    GAINS_CHANGED = "breaking", "The policy was trained with other PD gains.", _MATCH
    TERMS_CHANGED = "breaking", "A flat observation holds other terms, or holds them in another order.", _MATCH
    WRAPPERS_CHANGED = (
        "breaking",
        "The policy was trained under other wrappers, which change what its numbers mean.",
        "Use exactly the wrappers that `inspect` lists, and no NormalizeObservation. Or export with --unwrap.",
    )
    METADATA_CHANGED = "breaking", "The policy's metadata is not what the contract states.", _MATCH

    # The policy as a whole.
    CONTROL_PERIOD_CHANGED = (
        "breaking",
        "The policy was trained for another control rate.",
        "Run it at its own rate, or train it at the application's.",
    )
    EXTRA_REMOVED = "breaking", "An extra was removed.", "Stop asking for it, or waive this if no caller uses it."
    EXTRA_SHAPE_CHANGED = "breaking", "An extra has another shape.", "Update the code that reads it."
    EXTRA_ADDED = "note", "There is a new extra.", _NOTHING
    KNOB_REMOVED = (
        "breaking",
        "The policy no longer takes this setting (temperature or epsilon), so a value above 0 is an error.",
        "Waive this if no call passes a value above 0.",
    )
    DEFAULT_CHANGED = (
        "warning",
        "The policy's default temperature or epsilon is different.",
        "Pass `temperature` and `epsilon` explicitly.",
    )
    STATE_ADDED = (
        "breaking",
        "The policy became recurrent, and a caller of the older one may keep no state.",
        "Keep an agent or a snapshot for each episode, and reset it. Then waive this.",
    )
    STATE_NOT_ACCEPTED = (
        "breaking",
        "The policy is recurrent, but the application keeps no state.",
        "Keep an agent for each episode, or train without memory.",
    )
    STATE_CHANGED = "warning", "Running agents' state cannot carry over.", 'Swap or restore with `state="reset"`.'
    STATE_FITS = (
        "note",
        "Running agents' state has the right shape, but was made by another policy.",
        'Swap or restore with `state="reset"` or `state="keep"`.',
    )

    # Versions.
    FORMAT_NOT_ACCEPTED = "breaking", "The application does not read this format.", "Upgrade the application first."
    TRAINER_NOT_ACCEPTED = (
        "breaking",
        "The policy was not made by the contract's trainer.",
        "Use the contract's trainer.",
    )
    TRAINER_VERSION_OUT_OF_RANGE = (
        "breaking",
        "The trainer's version is outside the contract's range.",
        "Train with a version in the range, or widen it.",
    )
    TRAINER_CHANGED = "note", "Another trainer made it, so their versions do not compare.", _NOTHING
    TRAINER_VERSION_NEWER = "note", "A newer trainer release made it.", _NOTHING
    TRAINER_VERSION_OLDER = "warning", "An older trainer release made it.", "Check that this is the file you meant."

    # Behaviour, with --drift.
    RETURN_DROPPED = (
        "breaking",
        "The policy earns clearly less than the older one.",
        "Check the order and units of its observations and actions, and how long it trained.",
    )
    AGREEMENT_LOW = "breaking", "The two policies choose the same discrete action too rarely.", _RETRAIN
    KL_HIGH = "breaking", "The two policies' action probabilities are too far apart.", _RETRAIN
    DISTANCE_HIGH = "breaking", "The two policies' continuous actions are too far apart.", _RETRAIN
    EPISODES_CUT_OFF = "warning", "Episodes were cut off, so the returns are partial.", "Raise `--max-steps`."
    DRIFT_NOT_MEASURED = (
        "breaking",
        "At least one of the two policies could not be run.",
        "Fix the cause that is named.",
    )

    # Behaviour, with --robot.
    ROBOT_FELL = "breaking", "The simulated robot falls.", _WATCH
    TRACKING_WORSE = "breaking", "The robot follows its commands clearly worse than with the older policy.", _WATCH

    # Behaviour, with --logs.
    VALUE_DROPPED = (
        "breaking",
        "The log shows that the policy earns significantly less than the older one.",
        "Keep the older policy. Train on more decisions, and check that both explore as much.",
    )
    VALUE_NOT_JUDGED = (
        "breaking",
        "The log cannot judge whether the policy earns less than the older one.",
        "Fix the cause that is named.",
    )
    VALUE_ESTIMATED = "note", "The log does not show that the policy earns less than the older one.", _NOTHING
    SERVED_OTHERWISE = (
        "warning",
        "The policies were compared at a default that the older one was not served with.",
        "Pass the `--epsilon` or `--temperature` that the new one will be served with.",
    )

    WAIVER_UNUSED = "note", "A waiver matches no finding.", "Remove it, or it will hide the next such change."


_UNWAIVABLE = frozenset(
    {
        Rule.FILE_DAMAGED,
        Rule.FORMAT_UNSUPPORTED,
        Rule.GRAPH_MISMATCH,
        Rule.REPLAY_FAILED,
        Rule.DEVICE_UNSUPPORTED,
        Rule.CHECKPOINT_DAMAGED,
        Rule.EXPORT_FAILED,
    }
)
