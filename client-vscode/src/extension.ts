/** A thin client: the server holds the logic. VS Code activates it only in a trusted workspace. */

import * as vscode from "vscode";

import { onSelectionChange } from "./interpreter";
import { clearApiKey, setApiKey } from "./model";
import { ReportPanel } from "./report";
import { Server } from "./server";
import { StatusItem } from "./status";

const PREFIX = "stitch.editor.";
const NEED_A_RESTART = ["stitch.interpreter", "stitch.model", "stitch.baseUrl"];

let running: Server | undefined;
let lastEditor: vscode.TextEditor | undefined;

/** While the report or the log has the focus, commands mean the file that had it last. */
function noteEditor(editor: vscode.TextEditor | undefined): void {
  if (editor && editor.document.uri.scheme !== "output") {
    lastEditor = editor;
  }
}

/** Runs a server command on whatever the cursor is in. */
async function atCursor(server: Server, command: string, ...rest: string[]): Promise<void> {
  const editor = lastEditor;
  if (editor?.document.uri.scheme !== "file" || editor.document.isClosed) {
    void vscode.window.showInformationMessage("Open a saved Python or CUDA file first.");
  } else if (await server.ensureRunning()) {
    const place = [editor.document.uri.toString(), editor.selection.active.line];
    await vscode.commands.executeCommand(command, ...place, ...rest);
  }
}

async function loadProfile(server: Server): Promise<void> {
  const chosen = await vscode.window.showOpenDialog({
    title: "A capture from Nsight Systems, Nsight Compute or torch.profiler",
    filters: { Captures: ["sqlite", "nsys-rep", "ncu-rep", "ncu-repz", "csv", "json", "gz"] },
  });
  if (chosen?.[0]) {
    await atCursor(server, "stitch.profile", chosen[0].fsPath);
  }
}

export async function activate(context: vscode.ExtensionContext): Promise<void> {
  const status = new StatusItem({ menu: `${PREFIX}menu`, restart: `${PREFIX}restart` });
  const panel = new ReportPanel();
  noteEditor(vscode.window.activeTextEditor);
  const server = (running = new Server(context, status, panel));
  const restart = () => void server.restart();
  const commands: Record<string, () => unknown> = {
    run: () => atCursor(server, "stitch.run"),
    verify: () => atCursor(server, "stitch.verify"),
    profile: () => atCursor(server, "stitch.profile"),
    report: () => atCursor(server, "stitch.report"),
    optimize: () => atCursor(server, "stitch.optimize"),
    loadProfile: () => loadProfile(server),
    cancel: async () =>
      (await server.ensureRunning()) && vscode.commands.executeCommand("stitch.cancel"),
    setApiKey: () => setApiKey(context.secrets),
    clearApiKey: () => clearApiKey(context.secrets),
    restart: () => server.restart(true),
    showLog: () => {
      server.log.show();
    },
    menu: () => vscode.commands.executeCommand("workbench.action.quickOpen", ">Stitch: "),
  };
  context.subscriptions.push(
    status,
    panel,
    server.log,
    ...Object.entries(commands).map(([name, run]) =>
      vscode.commands.registerCommand(PREFIX + name, run),
    ),
    vscode.window.onDidChangeActiveTextEditor(noteEditor),
    context.secrets.onDidChange(restart),
    vscode.workspace.onDidChangeConfiguration((change) => {
      if (NEED_A_RESTART.some((setting) => change.affectsConfiguration(setting))) {
        restart();
      }
    }),
    ...(await onSelectionChange(restart)),
  );
  await server.restart();
}

export async function deactivate(): Promise<void> {
  await running?.stop();
}
