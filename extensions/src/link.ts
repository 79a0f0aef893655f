/** What the page knows of one notebook's cluster. It polls only while the panel shows that notebook. */

import { NotebookPanel } from '@jupyterlab/notebook';
import { Kernel } from '@jupyterlab/services';
import { Signal } from '@lumino/signaling';

import { runAttach, runResume } from './addedCells';
import { isPython, startFlags, startLine } from './notebook';
import {
  Action,
  ANNOUNCEMENT,
  ask,
  Kept,
  load,
  lookForKept,
  Notice,
  Question,
  Report,
  VariableList,
  VERSION
} from './protocol';

const POLL_MS = 1000;
const PENDING_POLL_MS = 250;
// Looking without ezpz_nb loaded makes the kernel busy for a moment, so it is rare.
const LOOK_MS = 10000;

/** Why there is no report, or 'ready'. */
export type Reach = 'no-kernel' | 'not-python' | 'connecting' | 'not-loaded' | 'other-version' | 'ready';

export type HeldList = VariableList & { at: Date };

export class Link {
  readonly changed = new Signal<this, void>(this);
  report: Report | null = null;
  /** The kernel has stopped answering, so the report is old. */
  silent = false;
  /** The action that the user has asked for, until the kernel has answered. */
  requested: Action | null = null;
  /** The button whose cell is queued or running. */
  inCell: 'resume' | 'attach' | null = null;
  filter = '';
  variableFilter = '';
  /** The kernel sends each list once, so it is kept from one report to the next. */
  variableList: HeldList | null = null;

  private _found: 'unknown' | 'restarted' | 'absent' | 'other-version' | 'announced' | 'loaded' = 'unknown';
  private _page = 0;
  private _flags: string | null = null;
  private _error: Notice | null = null;
  private _dismissed = '';
  private _watched = false;
  private _timer = 0;
  private _asked = 0;
  private _answered = 0;
  private _seen: { kept: Kept[]; at: number } | null = null;
  private _looking = false;
  private _hasAttached = false;

  constructor(readonly notebook: NotebookPanel) {
    const session = notebook.sessionContext;
    session.kernelChanged.connect(() => this._forget('unknown'), this);
    session.connectionStatusChanged.connect(this._onConnection, this);
    session.statusChanged.connect(this._onStatus, this);
    session.iopubMessage.connect((_, message) => {
      if ((message.header.msg_type as string) === ANNOUNCEMENT) {
        [this._found, this._answered] = ['announced', this._asked];
        this._poll();
      }
    }, this);
    notebook.disposed.connect(() => {
      this.watch(false);
      Signal.clearData(this);
    });
    this._poll();
  }

  get reach(): Reach {
    if (!this._kernel) {
      return this.notebook.sessionContext.kernelDisplayStatus === 'initializing' ? 'connecting' : 'no-kernel';
    }
    if (!isPython(this.notebook)) {
      return 'not-python';
    }
    if (this._found === 'absent' || this._found === 'restarted' || (this.requested && !this.report)) {
      return 'not-loaded';
    }
    return this._found === 'other-version' ? 'other-version' : this.report ? 'ready' : 'connecting';
  }

  /** The flags for Start: the notebook's own until the user edits them, so that its cell reuses the ranks. */
  get flags(): string {
    return this._flags ?? startFlags(this.notebook) ?? '';
  }

  /** The flags of the notebook's `start` line, if the panel has got it ranks that this line would refuse. */
  get refusedFlags(): string | null {
    const report = this.report;
    const isFromPanel = report && (report.started_with !== null || this._hasAttached);
    return isFromPanel && report.refused_flags === startFlags(this.notebook) ? report.refused_flags : null;
  }

  get canResume(): boolean {
    return Boolean(this.report?.can_resume && !this.report.pending && !this.requested && !this.inCell);
  }

  get notice(): Notice | null {
    const notice = this._error ?? this.report?.notice;
    return notice && notice.id !== this._dismissed ? notice : null;
  }

  get kept(): Kept[] {
    if (this.reach !== 'not-loaded' || !this._seen) {
      return this.report?.kept ?? [];
    }
    const passed = (Date.now() - this._seen.at) / 1000;
    return this._seen.kept.map(each => ({ ...each, seconds_left: each.seconds_left - passed }));
  }

  /** Where automatic mode would run cells with these sources, or null if the kernel does not say. */
  async places(cells: string[]): Promise<(string | null)[] | null> {
    const kernel = this._kernel;
    const answer = kernel && (await ask(kernel, { filter: '', page: 0, cells }));
    return answer && typeof answer === 'object' && answer.automatic ? (answer.places ?? null) : null;
  }

  can(action: Action): boolean {
    const report = this.report;
    if (this.requested || (this.inCell === 'attach' && (action === 'start' || action === 'attach'))) {
      return false;
    }
    if (!report) {
      return (action === 'start' || action === 'attach') && this.reach === 'not-loaded';
    }
    const starting = report.state === 'starting';
    return {
      start: report.state === 'stopped' && !report.pending,
      attach: report.state === 'stopped' && !report.pending,
      interrupt: starting || (report.state === 'busy' && !report.pending),
      restart: report.size > 0 && !report.pending,
      stop: starting || (report.size > 0 && !report.pending)
    }[action];
  }

  setFlags(flags: string): void {
    this._flags = flags;
    this.changed.emit();
  }

  show(filter: string, page: number): void {
    [this.filter, this._page] = [filter, page];
    this._poll();
  }

  filterVariables(filter: string): void {
    this.variableFilter = filter;
    this._poll();
  }

  /** A later report brings the list. If the ranks have just gone, so has the button. */
  async listVariables(): Promise<void> {
    const kernel = this._kernel;
    if (kernel) {
      await this._ask(kernel, { list_variables: true });
    }
  }

  dismissNotice(): void {
    this._dismissed = this.report?.notice?.id ?? '';
    this._error = null;
    this.changed.emit();
  }

  watch(watched: boolean): void {
    if (watched !== this._watched) {
      this._watched = watched;
      this._seen = null;
      this._poll();
    }
  }

  /** Bring the report up to date, which it is not while the panel is hidden. */
  async refresh(): Promise<void> {
    const kernel = this._kernel;
    if (kernel && this._found === 'loaded') {
      await this._ask(kernel);
    }
  }

  async act(action: Action, details: Pick<Question, 'keep' | 'name'> = {}): Promise<void> {
    const kernel = this._kernel;
    if (!kernel || this.requested) {
      return;
    }
    this.requested = action;
    this.dismissNotice();
    const failure = (this.report ? null : await load(kernel)) ?? (await this._begin(kernel, action, details));
    this._error = failure ? { id: 'page', text: failure, failed: true } : null;
    this.requested = null;
    this.changed.emit();
  }

  resume(): void {
    this.dismissNotice();
    void this._runCell('resume', runResume(this.notebook));
  }

  /** Return why the action could not begin, if it could not. */
  private async _begin(
    kernel: Kernel.IKernelConnection,
    action: Action,
    details: Pick<Question, 'keep' | 'name'>
  ): Promise<string | null> {
    if (action === 'start') {
      await this._ask(kernel); // the report may be too old to have this notebook's kept ranks
    }
    const own = action === 'start' && this.kept.find(each => each.ours);
    if (own || action === 'attach') {
      const flags = own && this.flags.trim();
      const line = flags ? startLine(flags) : `%ezpz_cluster attach ${own ? own.name : details.name}`;
      this._hasAttached = true;
      void this._runCell('attach', runAttach(this.notebook, line));
      return null;
    }
    const answer = await this._ask(kernel, { action, flags: this.flags, ...details });
    if (answer === 'silent') {
      return `The kernel has not answered. It will ${action} when it does; if it hangs, restart the kernel.`;
    }
    return answer === 'absent' ? 'This kernel cannot serve the panel: use %ezpz_cluster.' : answer.refusal;
  }

  private async _runCell(button: 'resume' | 'attach', run: Promise<unknown>): Promise<void> {
    this.inCell = button;
    this.changed.emit();
    await run.catch(() => null); // the cell shows its own failure
    await this.refresh();
    this.inCell = null;
    this.changed.emit();
  }

  private get _kernel(): Kernel.IKernelConnection | null {
    const kernel = this.notebook.isDisposed ? null : this.notebook.sessionContext.session?.kernel;
    return kernel && !kernel.isDisposed && kernel.status !== 'dead' ? kernel : null;
  }

  private _onStatus(_: unknown, status: Kernel.Status): void {
    if (status === 'restarting' || status === 'autorestarting' || status === 'dead') {
      this._forget('restarted');
    } else if (status === 'idle' && this.reach === 'not-loaded') {
      this._poll();
    }
  }

  private _onConnection(_: unknown, status: Kernel.ConnectionStatus): void {
    if (status === 'connected' && this._found === 'absent') {
      this._found = 'unknown'; // an announcement may have been missed
    }
    this.silent = status !== 'connected' && this.report !== null;
    this._poll();
  }

  private _forget(found: 'unknown' | 'restarted'): void {
    this._found = found;
    this._answered = this._asked; // whatever is still on its way is about the old kernel
    this.report = this.variableList = this._error = this._seen = null;
    this.silent = false;
    this._poll();
  }

  /**
   * A kernel without ezpz_nb says "idle" after it answers, even in mid-cell. So it is asked only once,
   * on connecting or while it is idle; if it loads ezpz_nb later, it announces that.
   */
  private _isWorthAsking(kernel: Kernel.IKernelConnection): boolean {
    if (kernel.connectionStatus !== 'connected' || !isPython(this.notebook)) {
      return false;
    }
    if (this._found === 'restarted') {
      return this._watched && kernel.status === 'idle'; // a profile may load ezpz_nb as the kernel starts
    }
    return (
      this._found === 'unknown' || this._found === 'announced' || (this._found === 'loaded' && this._watched)
    );
  }

  private _poll(): void {
    window.clearTimeout(this._timer);
    const kernel = this._kernel;
    if (kernel && this._isWorthAsking(kernel)) {
      void this._ask(kernel);
    } else if (kernel && this._found === 'absent' && this._watched) {
      this._watchKept(kernel);
    }
    this.changed.emit();
  }

  /** Ranks may have outlived the kernel before this one. If none has, one look is enough. */
  private _watchKept(kernel: Kernel.IKernelConnection): void {
    const seen = this._seen;
    if (seen?.kept.length === 0) {
      return;
    }
    const pause = seen?.kept.every(each => each.state) ? LOOK_MS : POLL_MS;
    if (!this._looking && kernel.status === 'idle' && (!seen || Date.now() - seen.at >= pause)) {
      this._looking = true;
      void lookForKept(kernel)
        .then(kept => (this._seen = { kept, at: Date.now() }))
        .catch(() => null)
        .finally(() => {
          this._looking = false;
          this.changed.emit();
        });
    }
    this._timer = window.setTimeout(() => this._poll(), POLL_MS);
  }

  private async _ask(kernel: Kernel.IKernelConnection, order?: Partial<Question>): ReturnType<typeof ask> {
    window.clearTimeout(this._timer);
    const number = ++this._asked;
    const held = this.variableList;
    const variables = { filter: this.variableFilter, has: held && { id: held.id, filter: held.filter } };
    const notebook_flags = startFlags(this.notebook);
    const question = { filter: this.filter, page: this._page, variables, notebook_flags, ...order };
    const answer = await ask(kernel, question);
    if (number > this._answered) {
      this._answered = number;
      this._take(answer);
    }
    return answer;
  }

  private _holdVariables(variables: Report['variables']): void {
    const held = this.variableList?.id === variables?.taken?.id ? this.variableList : null;
    const list = variables?.list;
    this.variableList = list ? { ...list, at: held?.at ?? new Date(Date.now() - 1000 * list.age) } : held;
  }

  private _take(answer: Report | 'absent' | 'silent'): void {
    this.silent = answer === 'silent';
    if (answer === 'absent') {
      [this._found, this.report] = ['absent', null];
    } else if (answer !== 'silent') {
      const understood = answer.version === VERSION;
      [this._found, this.report] = understood ? ['loaded', answer] : ['other-version', null];
    }
    if (!this.requested && !this.inCell && !this.report?.size) {
      this._hasAttached = false;
    }
    if (answer !== 'silent') {
      this._holdVariables(this.report?.variables ?? null);
    }
    window.clearTimeout(this._timer);
    if (this._watched && (this.silent || this.report)) {
      const pending = this.report?.pending || this.report?.variables?.pending;
      this._timer = window.setTimeout(() => this._poll(), pending ? PENDING_POLL_MS : POLL_MS);
    } else if (answer === 'absent') {
      this._poll();
    }
    this.changed.emit();
  }
}
