"""How each agent is set up and started, and the steps by which the model has it edit a file."""

import os
import shutil
import subprocess
from pathlib import Path

from tests.support import npm
from tests.support.checkout import ROOT
from tests.support.program import openllm

KEY = "dummy-key"
PACKAGES = {"@openai/codex": "0.177.3", "@anthropic-ai/claude-code": "2.1.358", "opencode-ai": "1.19.5"}
LAST_WORDS = "The colour is changed."


def install():
    """Return the folder of their commands."""
    return npm.install(PACKAGES) / "node_modules" / ".bin"


def call(tool, /, **arguments):
    parameters = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in arguments.items())
    return f"<tool_call>\n<function={tool}>\n{parameters}</function>\n</tool_call>"


class Program:
    """One agent, with a home and a project of its own, and nothing of our environment."""

    name: str
    settings_file: str
    variables = ()
    connect_flags = ()

    def __init__(self, folder, commands, trap):
        self.home, self.project = folder / "home", folder / "project"
        self.notes = self.project / "notes.txt"
        for each in (self.home / "tmp", self.project):
            each.mkdir(parents=True)
        self.notes.write_text("colour = red\n")
        self.picture = shutil.copy(ROOT / "docs" / "chat.png", self.project)
        self.environment = {
            "PATH": os.pathsep.join([str(commands), str(Path(shutil.which("node")).parent), os.defpath]),
            "HOME": str(self.home),
            "TMPDIR": str(self.home / "tmp"),
            "OPENLLM_API_KEY": KEY,
            **dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"], trap),
            **dict.fromkeys(["NO_PROXY", "no_proxy"], "127.0.0.1"),
            **dict(self.variables),
        }

    def connect(self, address):
        self.settings = self.home.parent / self.settings_file
        self.settings.parent.mkdir(exist_ok=True)
        flags = ["--endpoint", address, "--api-key", KEY, *self.connect_flags]
        self.settings.write_text(openllm("connect", self.name, *flags).ok)

    def run(self, task, seconds):
        """Return what it printed."""
        done = subprocess.run(
            [self.name, *self.arguments(task)],
            cwd=self.project,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=seconds,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


class Codex(Program):
    name = "codex"
    settings_file = "home/.codex/openllm.config.toml"
    _QUIET = """\
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
[features]
apps = false
plugins = false
remote_plugin = false
daemon_auto_start = false
daemon_updates = false
"""

    def connect(self, address):
        super().connect(address)
        self.settings.with_name("config.toml").write_text(self._QUIET)

    def arguments(self, task):
        return [
            "exec",
            "--profile=openllm",
            "--strict-config",
            "--skip-git-repo-check",
            "--sandbox=workspace-write",
            task,
        ]

    def patch(self, old, new):
        return f"*** Begin Patch\n*** Update File: notes.txt\n@@\n-colour = {old}\n+colour = {new}\n*** End Patch"

    def edit(self, old, new):
        return call("exec_command", cmd=f"apply_patch <<'END'\n{self.patch(old, new)}\nEND")

    def steps(self, old, new):
        read = call("exec_command", cmd="cat notes.txt")
        return [f"I read it first.\n\n{read}", self.edit(old, new), read, LAST_WORDS]

    def detour(self):
        """Steps with rarer tools, and words that the model then reads if they worked."""
        return [call("view_image", path=self.picture), call("goals__get_goal")], "remainingTokens"


class CodexAsGpt(Codex):
    """To a model that it knows by name, Codex offers a custom tool and its own search for tools."""

    connect_flags = ("--model", "gpt-5.5")

    def edit(self, old, new):
        return call("apply_patch", input=self.patch(old, new))

    def detour(self):
        return [call("tool_search", query="get goal"), call("goals__get_goal")], "remainingTokens"


class Claude(Program):
    name = "claude"
    settings_file = "home/.claude/openllm.json"
    variables = (
        ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"),
        ("DISABLE_AUTOUPDATER", "1"),
        ("DISABLE_TELEMETRY", "1"),
        ("AWS_EC2_METADATA_DISABLED", "true"),
        ("METADATA_SERVER_DETECTION", "none"),
    )

    def arguments(self, task):
        return ["--settings", self.settings, "--permission-mode=acceptEdits", "--print", task]

    def steps(self, old, new):
        edit = call("Edit", file_path=self.notes, old_string=old, new_string=new)
        read = call("Read", file_path=self.notes)
        return [f"I read it first.\n\n{read}", edit, call("Bash", command="cat notes.txt"), LAST_WORDS]

    def detour(self):
        search = call("ToolSearch", query="select:CronList", max_results=1)
        return [call("Read", file_path=self.picture), search, call("CronList")], "No scheduled jobs"


class Opencode(Program):
    name = "opencode"
    settings_file = "project/opencode.json"
    variables = (
        *(
            (f"OPENCODE_DISABLE_{name}", "1")
            for name in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
        ),
        ("npm_config_offline", "true"),  # At each start it would install a package for plug-ins.
    )

    def arguments(self, task):
        return ["run", "--pure", task]

    def steps(self, old, new):
        edit = call("edit", filePath=self.notes, oldString=old, newString=new)
        read = call("read", filePath=self.notes)
        return [f"I read it first.\n\n{read}", edit, call("bash", command="cat notes.txt"), LAST_WORDS]

    def detour(self):
        return [call("read", filePath=self.picture)], "Image read successfully"
