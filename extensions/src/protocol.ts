/** What the page and ezpz_nb/notebook/frontend/panel.py say to each other. */

import { Kernel, KernelMessage } from '@jupyterlab/services';

export const VERSION = 2;
export const ANNOUNCEMENT = 'ezpz_nb_loaded';
const TARGET = 'ezpz_nb';
const PATIENCE_MS = 5000;

export const RANK_STATES = ['dead', 'stuck', 'waiting', 'busy', 'starting', 'idle'] as const;
export type RankState = (typeof RANK_STATES)[number];
export type Action = 'start' | 'interrupt' | 'restart' | 'stop';

export interface Question {
  filter: string;
  page: number;
  action?: Action;
  flags?: string;
  /** Whether a restart keeps the ranks' variables. */
  keep?: boolean;
}

export interface Rank {
  rank: number;
  host: string;
  device: string;
  pid: number;
  state: RankState;
  memory: number;
  device_memory: number;
}

export interface Notice {
  id: string;
  text: string;
  failed: boolean;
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
  pending: Action | null;
  notice: Notice | null;
  refusal: string | null;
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

/** Load ezpz_nb unseen, after the cells that are running or queued. Return why it failed, if it did. */
export async function load(kernel: Kernel.IKernelConnection): Promise<string | null> {
  const request = { code: '%load_ext ezpz_nb', silent: true, store_history: false, stop_on_error: false };
  const { content } = await kernel.requestExecute(request).done;
  if (content.status === 'ok') {
    return null;
  }
  return content.status === 'error'
    ? `ezpz_nb did not load (${content.ename}: ${content.evalue}). Install it in this kernel's environment.`
    : 'The start was dropped because a cell before it failed. Start again.';
}
