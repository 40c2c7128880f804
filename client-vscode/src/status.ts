/** The status bar item: the state of the pair that the active file belongs to. */

import * as vscode from "vscode";

/** The most pressing comes first. */
const ICONS = { bad: "error", busy: "sync~spin", doubtful: "warning", good: "pass", idle: "zap" };

export interface PairStatus {
  name: string;
  kind: keyof typeof ICONS;
  text: string;
  uris: string[];
}

export class StatusItem implements vscode.Disposable {
  private readonly item = vscode.window.createStatusBarItem(
    "stitch",
    vscode.StatusBarAlignment.Right,
  );
  private readonly listener = vscode.window.onDidChangeActiveTextEditor(() => {
    this.render();
  });
  private pairs: PairStatus[] = [];
  private problem: { brief: string; message: string } | undefined;

  /** A click lists the commands, or tries again to start and says what is wrong. */
  constructor(private readonly commands: { menu: string; restart: string }) {
    this.item.name = "Stitch";
  }

  showPairs(pairs: PairStatus[]): void {
    [this.pairs, this.problem] = [pairs, undefined];
    this.render();
  }

  showProblem(brief: string, message: string): void {
    [this.pairs, this.problem] = [[], { brief, message }];
    this.render();
  }

  private render(): void {
    const document = vscode.window.activeTextEditor?.document;
    const own = this.pairs.filter(({ uris }) => document && uris.includes(document.uri.toString()));
    const [first] = Object.keys(ICONS).flatMap((kind) => own.filter((pair) => pair.kind === kind));
    const isWrong = first?.kind === "bad";
    this.item.backgroundColor = isWrong
      ? new vscode.ThemeColor("statusBarItem.errorBackground")
      : undefined;
    this.item.command = this.problem ? this.commands.restart : this.commands.menu;
    this.item.tooltip =
      this.problem?.message ?? own.map(({ name, text }) => `${name}: ${text}`).join("\n");
    if (first) {
      this.item.text = `$(${ICONS[first.kind]}) Stitch: ${first.text}`;
    } else {
      this.item.text = this.problem
        ? `$(warning) Stitch: not running, ${this.problem.brief}`
        : "$(zap) Stitch";
    }
    if (first ?? ["python", "cuda-cpp"].includes(document?.languageId ?? "")) {
      this.item.show();
    } else {
      this.item.hide();
    }
  }

  dispose(): void {
    this.item.dispose();
    this.listener.dispose();
  }
}
