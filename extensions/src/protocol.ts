/** What the page and ezpz_nb/notebook/frontend/panel.py say to each other. */

import { Kernel, KernelMessage } from '@jupyterlab/services';

export const VERSION = 2;
export const ANNOUNCEMENT = 'ezpz_nb_loaded';
const TARGET = 'ezpz_nb';
const PATIENCE_MS = 5000;

export const RANK_STATES = ['dead', 'stuck', 'waiting', 'busy', 'starting', 'idle'] as const;
export type RankState = (typeof RANK_STATES)[number];
export type Action = 'start' | 'interrupt' | 'restart' | 'stop' | 'attach';

export interface Question {
  filter: string;
  page: number;
  action?: Exclude<Action, 'attach'>;
  flags?: string;
  /** The flags of the notebook's own `start` line, if it has one. */
  notebook_flags?: string | null;
  /** Whether a restart keeps the ranks' variables. */
  keep?: boolean;
  /** The kept cluster to shut down. */
  name?: string;
  /** Sources of cells, for which the report gives `places`. */
  cells?: string[];
  /** Have the ranks list their variables anew. */
  list_variables?: boolean;
  /** The rows that the page wants, and those that it has and so need not be sent. */
  variables?: { filter: string; has: Pick<VariableList, 'id' | 'filter'> | null };
}

export interface Variable {
  name: string;
  /** Its type, and its shape, device and memory if it has them. */
  facts: string[];
  across_ranks: string;
  value: string;
  values: [ranks: string, text: string][];
  note: string;
}

export interface VariableList {
  id: string;
  filter: string;
  /** Seconds since it was taken. */
  age: number;
  total: number;
  matches: number;
  rows: Variable[];
  notes: string[];
}

/** How the latest list of variables stands to the ranks now. */
export interface Taken {
  id: string;
  in_cell: boolean;
  outdated: boolean;
}

/** A cluster that has outlived its kernel. Its state is null until asked, and its size 0 while it is queued. */
export interface Kept {
  name: string;
  size: number;
  notebook: string | null;
  ours: boolean;
  seconds_left: number;
  state: string | null;
}

export interface Rank {
  rank: number;
  host: string;
  device: string;
  pid: number;
  state: RankState;
  memory: number;
  device_memory: number;
  utilization: number | null;
}

export interface Notice {
  id: string;
  text: string;
  failed: boolean;
  /** What to show in place of a text that is too wide for the panel. */
  summary?: string | null;
}

export interface Report {
  version: number;
  state: 'stopped' | 'starting' | 'idle' | 'busy' | 'broken';
  background: boolean;
  time_left: number | null;
  size: number;
  hosts: number;
  counts: Partial<Record<RankState, number>>;
  memory: number;
  device_memory: number;
  matches: number;
  page: number;
  page_size: number;
  ranks: Rank[];
  pending: Exclude<Action, 'attach'> | null;
  notice: Notice | null;
  refusal: string | null;
  automatic: boolean;
  places: (string | null)[];
  /** The flags, if the panel started these ranks. */
  started_with: string | null;
  /** The question's `notebook_flags`, if the ranks have others. */
  refused_flags: string | null;
  kept: Kept[];
  /** How the job stands that was submitted for the ranks. */
  job: string;
  /** After a death: how far back a restart that keeps the variables may have to go. */
  going_back: string;
  /** Whether %ezpz_resume has a cell to go on with. An older kernel does not say. */
  can_resume?: boolean;
  /** The step and age of the latest snapshot, in a sentence. */
  snapshot?: string;
  /** A sentence, if the job has been idle for long. */
  idle?: string;
  /** Null without ranks. */
  variables: { pending: boolean; error: string | null; taken: Taken | null; list?: VariableList } | null;
}

/** Ask on the control channel, which answers during a busy cell. A kernel without ezpz_nb is 'absent'. */
export function ask(
  kernel: Kernel.IKernelConnection,
  question: Question
): Promise<Report | 'absent' | 'silent'> {
  const message = KernelMessage.createMessage<KernelMessage.ICommInfoRequestMsg>({
    msgType: 'comm_info_request',
    channel: 'shell',
    session: kernel.clientId,
    username: kernel.username,
    content: { target_name: TARGET, ...{ version: VERSION, ...question } }
  });
  return new Promise(resolve => {
    const future = kernel.sendControlMessage({ ...message, channel: 'control' } as never, true);
    // The future would wait for an "idle" as well, which ezpz_nb withholds.
    const settle = (answer: Report | 'absent' | 'silent') => {
      window.clearTimeout(timer);
      resolve(answer);
      window.setTimeout(() => future.dispose());
    };
    const timer = window.setTimeout(() => settle('silent'), PATIENCE_MS);
    future.onReply = reply => settle((reply.content as { [TARGET]?: Report })[TARGET] ?? 'absent');
    future.done.catch(() => settle('silent'));
  });
}

/** Ask a kernel that has not loaded the magics, and leave it so. One that lacks ezpz_nb has none. */
export async function lookForKept(kernel: Kernel.IKernelConnection): Promise<Kept[]> {
  const kept = "__import__('importlib').import_module('ezpz_nb.notebook.frontend.kept_report').for_page()";
  const request = { code: '', silent: true, stop_on_error: false, user_expressions: { kept } };
  const { content } = await kernel.requestExecute(request).done;
  if (content.status !== 'ok') {
    throw new Error('The question was dropped because a cell before it failed.');
  }
  const value = content.user_expressions.kept;
  return (value as { data?: { 'application/json'?: Kept[] } } | null)?.data?.['application/json'] ?? [];
}

/** Load ezpz_nb unseen, after the cells that are running or queued. Return why it failed, if it did. */
export async function load(kernel: Kernel.IKernelConnection): Promise<string | null> {
  const request = { code: '%load_ext ezpz_nb', silent: true, store_history: false, stop_on_error: false };
  const reply = await kernel.requestExecute(request).done.catch(() => null);
  if (!reply) {
    return 'The kernel ended before it had loaded ezpz_nb. Try again.';
  }
  const content = reply.content;
  if (content.status === 'ok') {
    return null;
  }
  return content.status === 'error'
    ? `ezpz_nb did not load (${content.ename}: ${content.evalue}). Install it in this kernel's environment.`
    : 'This was dropped because a cell before it failed. Try again.';
}
