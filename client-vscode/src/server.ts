/** Starts and stops the language server, and answers what it asks of the editor. */

import * as vscode from "vscode";
import { LanguageClient, State } from "vscode-languageclient/node";
import type {
  ClientCapabilities,
  LanguageClientOptions,
  StaticFeature,
} from "vscode-languageclient/node";

import { explain, findInterpreter, findProblem } from "./interpreter";
import { modelEnvironment } from "./model";
import type { Report, ReportPanel } from "./report";
import type { PairStatus, StatusItem } from "./status";

const [ASK, SAVE, STATUS, REPORT] = ["stitch/ask", "stitch/save", "stitch/status", "stitch.report"];

const ADDITIONS: StaticFeature = {
  fillClientCapabilities(capabilities: ClientCapabilities) {
    capabilities.experimental = { [ASK]: true, [SAVE]: true, [STATUS]: true, [REPORT]: true };
  },
  initialize: () => undefined,
  getState: () => ({ kind: "static" }),
  clear: () => undefined,
};

interface Question {
  message: string;
  detail: string;
  choices: string[];
}

/** In a dialog, since a notification hides itself while its job still waits. */
async function ask({ message, detail, choices }: Question): Promise<string | null> {
  const options = { modal: true, detail };
  return (await vscode.window.showInformationMessage(message, options, ...choices)) ?? null;
}

async function save({ uris }: { uris: string[] }): Promise<null> {
  // By document, since a file that was just edited may have no editor yet.
  for (const uri of uris) {
    await (await vscode.workspace.openTextDocument(vscode.Uri.parse(uri))).save();
  }
  return null;
}

/** Beside the original, or where it is already in view. */
async function open(uri: string): Promise<{ success: boolean }> {
  const shown = vscode.window.visibleTextEditors.find(
    (each) => each.document.uri.toString() === uri,
  );
  const viewColumn = shown?.viewColumn ?? vscode.ViewColumn.Beside;
  await vscode.window.showTextDocument(vscode.Uri.parse(uri), { viewColumn, preview: false });
  return { success: true };
}

export class Server {
  readonly log = vscode.window.createOutputChannel("Stitch", { log: true });
  private client: LanguageClient | undefined;
  private last: Promise<void> = Promise.resolve();

  constructor(
    private readonly context: vscode.ExtensionContext,
    private readonly status: StatusItem,
    private readonly panel: ReportPanel,
  ) {}

  /** Restarts follow one another. A problem is explained once, or whenever the user asked. */
  restart(isAsked = false): Promise<void> {
    this.last = this.last
      .then(() => this.stop())
      .then(() => this.start(isAsked))
      .catch((error: unknown) => {
        this.log.error(String(error));
        this.status.showProblem("it failed to start", "Its log says why.");
      });
    return this.last;
  }

  /** Tries once more if it is not running, since it may have been installed meanwhile. */
  async ensureRunning(): Promise<boolean> {
    await this.last;
    if (!this.client?.isRunning()) {
      await this.restart(true);
    }
    return this.client?.isRunning() ?? false;
  }

  async stop(): Promise<void> {
    const client = this.client;
    this.client = undefined;
    await client?.dispose().catch((error: unknown) => {
      this.log.warn(String(error));
    });
  }

  private async start(isAsked: boolean): Promise<void> {
    const interpreter = await findInterpreter();
    this.log.info(`Using ${interpreter.path}, from ${interpreter.origin}.`);
    const problem = await findProblem(interpreter);
    if (problem) {
      this.log.warn(problem.message);
      this.status.showProblem(problem.brief, problem.message);
      if (isAsked || !this.context.globalState.get(problem.message)) {
        await this.context.globalState.update(problem.message, true);
        void explain(problem);
      }
      return;
    }
    const env = { ...process.env, ...(await modelEnvironment(this.context.secrets)) };
    // -P keeps the workspace off the server's own import path.
    const run = {
      command: interpreter.path,
      args: ["-P", "-m", "stitch_server", "serve"],
      options: { env },
    };
    const client = (this.client = new LanguageClient("stitch", "Stitch", run, this.options()));
    client.registerFeature(ADDITIONS);
    client.onRequest(ASK, ask);
    client.onRequest(SAVE, save);
    client.onNotification(STATUS, ({ pairs }: { pairs: PairStatus[] }) => {
      this.status.showPairs(pairs);
    });
    client.onDidChangeState(({ newState }) => {
      if (newState === State.Stopped) {
        this.status.showProblem("it has stopped", "Its log says why.");
      } else {
        this.status.showPairs([]);
      }
    });
    await client.start();
  }

  private options(): LanguageClientOptions {
    const languages = ["python", "cuda-cpp", "cpp", "c"].map((language) => ({ language }));
    const files = [...languages, { pattern: "**/pyproject.toml" }];
    return {
      documentSelector: files.map((filter) => ({ ...filter, scheme: "file" })),
      outputChannel: this.log,
      middleware: {
        workspace: {
          // The same change may have begun a restart, and the old server must not be woken for it.
          didChangeConfiguration: async (sections, next) => {
            const client = this.client;
            await this.last;
            if (client === this.client) {
              await next(sections);
            }
          },
        },
        window: { showDocument: ({ uri }) => open(uri) },
        executeCommand: async (command, args, next) => {
          const result: unknown = await next(command, args);
          if (command === REPORT && result) {
            this.panel.show(result as Report);
          }
          return result;
        },
      },
    };
  }
}
