/** Finds the Python that runs the server, and says what is wrong with it. */

import { execFile } from "node:child_process";
import { existsSync } from "node:fs";
import { homedir } from "node:os";
import { join, resolve } from "node:path";
import { promisify } from "node:util";

import { PVSC_EXTENSION_ID, PythonExtension } from "@vscode/python-extension";
import * as vscode from "vscode";

export interface Interpreter {
  path: string;
  origin: string;
}

export interface Problem {
  /** For the status bar. */
  brief: string;
  message: string;
  command?: string;
}

const CAUSES: Record<string, string> = {
  ENOENT: "there is no such file",
  EACCES: "it is not a program that you may run",
  SIGTERM: "it did not answer in a minute",
};

const PROBE = `
import importlib.util, sys
print("old" if sys.version_info < (3, 11) else bool(importlib.util.find_spec("stitch_server")))`;

/** The Python extension is optional. */
async function pythonExtension(): Promise<PythonExtension | undefined> {
  return vscode.extensions.getExtension(PVSC_EXTENSION_ID) ? PythonExtension.api() : undefined;
}

export async function onSelectionChange(listener: () => void): Promise<vscode.Disposable[]> {
  const python = await pythonExtension();
  return python ? [python.environments.onDidChangeActiveEnvironmentPath(listener)] : [];
}

/** An environment's folder stands for its Python. */
function expand(path: string, root: string): string {
  const spelled = path.replace("${workspaceFolder}", root).replace(/^~(?=\/)/, homedir());
  const inside = resolve(root, spelled, "bin", "python");
  if (existsSync(inside)) {
    return inside;
  }
  return spelled.includes("/") ? resolve(root, spelled) : spelled;
}

/** The setting, the selected interpreter, the workspace's .venv, and then PATH. */
export async function findInterpreter(): Promise<Interpreter> {
  const folder = vscode.workspace.workspaceFolders?.[0]?.uri;
  const named = vscode.workspace.getConfiguration("stitch", folder).get("interpreter", "").trim();
  if (named) {
    return { path: expand(named, folder?.fsPath ?? homedir()), origin: "stitch.interpreter" };
  }
  const environments = (await pythonExtension())?.environments;
  const active = environments?.getActiveEnvironmentPath(folder);
  const selected = active && (await environments?.resolveEnvironment(active))?.executable.uri;
  if (selected) {
    return { path: selected.fsPath, origin: "the Python extension" };
  }
  const local = folder && join(folder.fsPath, ".venv", "bin", "python");
  return local && existsSync(local)
    ? { path: local, origin: "the workspace's .venv" }
    : { path: "python3", origin: "PATH" };
}

export async function findProblem({ path, origin }: Interpreter): Promise<Problem | undefined> {
  if (process.platform !== "linux") {
    const message = "Stitch runs on Linux. Open your project through Remote-SSH or WSL.";
    return { brief: "needs Linux", message };
  }
  const named = `${path} (from ${origin})`;
  let answer: string | undefined;
  try {
    // From the root folder, so that no file of the workspace can stand in for a module.
    const options = { cwd: "/", timeout: 60_000 };
    const { stdout } = await promisify(execFile)(path, ["-c", PROBE], options);
    answer = stdout.trim().split("\n").pop();
  } catch (error) {
    const { code, signal } = error as { code?: string | number; signal?: string };
    const ending = String(code ?? signal);
    const cause = CAUSES[ending] ?? `it ended with ${ending}`;
    return { brief: "no such Python", message: `Stitch cannot run ${named}: ${cause}.` };
  }
  if (answer === "old") {
    const message = `Stitch needs Python 3.11 or later, and ${named} is older.`;
    return { brief: "needs Python 3.11", message };
  }
  const command = `${/^[\w./-]+$/.test(path) ? path : JSON.stringify(path)} -m pip install .`;
  const message = `Stitch is not installed for ${named}. In a clone of Stitch, run: ${command}`;
  return answer === "True" ? undefined : { brief: "not installed", message, command };
}

/** The settings editor opens on the user's own, where a remote window does not list this one. */
async function askForInterpreter(): Promise<void> {
  const settings = vscode.workspace.getConfiguration("stitch");
  const path = await vscode.window.showInputBox({
    title: "The Python that has Stitch and torch",
    prompt: "Its path, or its environment's folder.",
    value: settings.get("interpreter", ""),
    ignoreFocusOut: true,
  });
  if (path !== undefined) {
    const isWorkspaces = settings.inspect("interpreter")?.workspaceValue !== undefined;
    await settings.update("interpreter", path.trim(), !isWorkspaces);
  }
}

export async function explain({ message, command }: Problem): Promise<void> {
  const [copy, select] = ["Copy the Command", "Choose Another Python"];
  const choice = await vscode.window.showWarningMessage(
    message,
    ...(command ? [copy] : []),
    select,
  );
  const isNamed = vscode.workspace.getConfiguration("stitch").get("interpreter");
  if (choice === copy && command) {
    await vscode.env.clipboard.writeText(command);
  } else if (choice === select && !isNamed && (await pythonExtension())) {
    await vscode.commands.executeCommand("python.setInterpreter");
  } else if (choice === select) {
    await askForInterpreter();
  }
}
