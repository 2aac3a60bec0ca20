"""Tools of the makers' own types that run on the client.

The makers' models know these by heart, so a request gives no schema. Any other model needs one, in the shape that the
client's code for the tool expects.
"""

from tokenweir.api.wire import Json

Definition = tuple[str, Json]  # a description, and the schema of the arguments


def _field(kind: str, description: str) -> Json:
    return {"type": kind, "description": description}


def _list_of(kind: str, description: str) -> Json:
    return {"type": "array", "items": {"type": kind}, "description": description}


def _one_of(*words: str) -> Json:
    return {"type": "string", "enum": list(words)}


def _object(*required: str, **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


_TIMEOUT = _field("integer", "How long it may run, in milliseconds.")
_DIFF = (
    "For create_file, the file's lines, each with + before it. For update_file, hunks that start with a line @@, in "
    "which each line starts with a space (unchanged), - (removed) or + (added). No file headers or line numbers."
)

OPENAI_TOOLS: dict[str, Definition] = {
    "shell": (
        "Runs shell commands on the user's machine, one after another, and returns their output.",
        _object(
            "commands",
            commands=_list_of("string", "Each is a whole command line."),
            timeout_ms=_TIMEOUT,
            max_output_length=_field("integer", "The most characters of output to return."),
        ),
    ),
    "local_shell": (
        "Runs one program on the user's machine, and returns its output.",
        _object(
            "command",
            command=_list_of("string", 'The program and its arguments, such as ["bash", "-lc", "ls"].'),
            working_directory=_field("string", "Where to run it."),
            env={"type": "object", "additionalProperties": {"type": "string"}},
            timeout_ms=_TIMEOUT,
        ),
    ),
    "apply_patch": (
        "Creates, changes or deletes one file.",
        _object(
            "type",
            "path",
            type=_one_of("create_file", "update_file", "delete_file"),
            path=_field("string", "The file's path."),
            diff=_field("string", _DIFF),
        ),
    ),
}

_FILE_COMMANDS = ("view", "create", "str_replace", "insert")
_FILE_FIELDS = {
    "path": _field("string", "The path of the file or directory."),
    "view_range": _list_of("integer", "For view: the first and last line, counted from 1. -1 is the file's end."),
    "file_text": _field("string", "For create: all of the file's text."),
    "old_str": _field("string", "For str_replace: the exact text to replace, which must occur only once."),
    "new_str": _field("string", "For str_replace: the text to put in its place."),
    "insert_line": _field("integer", "For insert: the line after which to insert. 0 is the file's start."),
}
_INSERT_TEXT = _field("string", "For insert: the text to insert.")
_EDITS = "Views, creates and edits text files. Viewing a directory lists it."
_OLDER_FIELDS = _FILE_FIELDS | {"new_str": _field("string", "For str_replace and insert: the new text.")}
_EDITOR_WITH_UNDO = _EDITS, _object("command", "path", command=_one_of(*_FILE_COMMANDS, "undo_edit"), **_OLDER_FIELDS)
_POINTER_ACTIONS = ("mouse_move", "left_click", "left_click_drag", "right_click", "middle_click", "double_click")
_FIRST_ACTIONS = ("screenshot", "key", "type", "cursor_position", *_POINTER_ACTIONS)
_LATER_ACTIONS = ("triple_click", "left_mouse_down", "left_mouse_up", "scroll", "hold_key", "wait")
_DRIVES = "Uses a computer's mouse and keyboard, and takes screenshots."
_COMPUTER_FIELDS = {
    "coordinate": _list_of("integer", "The x and y of a pixel, from the top left."),
    "text": _field("string", "The text to type, or the keys to press, such as ctrl+s."),
}

# By a whole type, or by a type without its date, which then stands for the versions that are not listed.
_ANTHROPIC_TOOLS: dict[str, Definition] = {
    "bash": (
        "Runs a command in a bash session, which keeps its state between calls, and returns its output.",
        _object(
            command=_field("string", "The command line. It is needed unless restart is true."),
            restart=_field("boolean", "Start a new session."),
        ),
    ),
    "text_editor_20241022": _EDITOR_WITH_UNDO,
    "text_editor_20250124": _EDITOR_WITH_UNDO,
    "text_editor_20250429": (_EDITS, _object("command", "path", command=_one_of(*_FILE_COMMANDS), **_OLDER_FIELDS)),
    "text_editor": (
        _EDITS,
        _object("command", "path", command=_one_of(*_FILE_COMMANDS), **_FILE_FIELDS, insert_text=_INSERT_TEXT),
    ),
    "memory": (
        "Keeps notes between conversations, as files under /memories. View that directory before you start a task.",
        _object(
            "command",
            command=_one_of(*_FILE_COMMANDS, "delete", "rename"),
            **_FILE_FIELDS,
            insert_text=_INSERT_TEXT,
            old_path=_field("string", "For rename: the present path."),
            new_path=_field("string", "For rename: the new path."),
        ),
    ),
    "computer_20241022": (_DRIVES, _object("action", action=_one_of(*_FIRST_ACTIONS), **_COMPUTER_FIELDS)),
    "computer": (
        _DRIVES,
        _object(
            "action",
            action=_one_of(*_FIRST_ACTIONS, *_LATER_ACTIONS),
            **_COMPUTER_FIELDS,
            start_coordinate=_list_of("integer", "Where a drag starts."),
            scroll_direction=_one_of("up", "down", "left", "right"),
            scroll_amount=_field("integer", "Clicks of the wheel."),
            duration=_field("number", "For hold_key and wait: seconds."),
        ),
    ),
}


def anthropic_definition(tool_type: str) -> Definition | None:
    """None for a tool that runs at Anthropic."""
    return _ANTHROPIC_TOOLS.get(tool_type) or _ANTHROPIC_TOOLS.get(tool_type.rpartition("_")[0])
