/** What the side panel shows. */

import * as React from 'react';

import { count } from './format';
import { KeptClusters } from './kept';
import { Link, Reach } from './link';
import { focusActiveCell } from './notebook';
import { NoticeBox } from './notice';
import { Action, Report } from './protocol';
import { Ranks, Totals } from './ranks';
import { OtherFlagsWarning, SetUpOffer } from './setUp';
import { Variables } from './variables';

interface Props {
  link: Link;
  perform: (action: keyof typeof ACTIONS) => void;
}

export const ACTIONS: Record<Exclude<Action, 'attach'>, { label: string; caption: string }> = {
  start: { label: 'Start', caption: 'Start the ranks' },
  interrupt: { label: 'Interrupt', caption: "End the ranks' cell, and keep their variables" },
  restart: { label: 'Restart', caption: 'Replace the ranks, and keep or discard their variables' },
  stop: { label: 'Shut Down', caption: 'End the ranks, and lose their variables' }
};

const OUT_OF_REACH: Partial<Record<Reach, string>> = {
  'no-kernel': 'This notebook has no kernel. Choose a Python kernel to start ranks.',
  'not-python': 'Ranks need a Python kernel, and this notebook has another kind.',
  connecting: 'Waiting for the kernel…',
  'other-version':
    "The kernel's ezpz_nb and this extension are of different versions. Install the same one in both environments."
};

const UNDER_WAY = {
  start: 'Starting',
  interrupt: 'Interrupting',
  restart: 'Restarting',
  stop: 'Shutting down',
  attach: 'Attaching'
};

function headline(link: Link): [state: string, text: string] {
  const report = link.report;
  const action = link.requested ?? (link.inCell === 'attach' ? 'attach' : report?.pending);
  if (action) {
    return ['starting', `${UNDER_WAY[action]}…`];
  }
  if (link.kept.some(each => each.ours)) {
    return ['waiting', 'Kept, not attached'];
  }
  const state = report?.state ?? 'stopped';
  const busy = report?.background ? 'Busy in background' : 'Busy';
  return [state, { stopped: 'No ranks', starting: 'Starting…', idle: 'Idle', busy, broken: 'Broken' }[state]];
}

function advice(link: Link): string | null {
  const report = link.report;
  if (link.silent) {
    return 'The kernel is not answering, so this may be out of date.';
  }
  if (link.can('start') && link.kept.some(each => each.ours)) {
    return "Start also attaches this notebook's kept ranks, and starts no others.";
  }
  if (!report) {
    return link.requested ? 'Waiting for the kernel to load ezpz_nb.' : 'Start also runs %load_ext ezpz_nb.';
  }
  return report.state === 'broken' && !report.pending ? adviseOnDamage(report) : null;
}

function adviseOnDamage({ counts, size, can_resume }: Report): string {
  const restart = can_resume
    ? 'Resume replaces all ranks, and goes on with the cell. Restart only replaces them, and can keep'
    : 'Restart replaces all ranks, and can keep';
  if (counts.dead) {
    return counts.dead < size
      ? `${restart} the survivors' variables. A dead rank's come from a replica or a snapshot.`
      : `${restart} the variables of the latest snapshot, if there is one.`;
  }
  const cause = counts.stuck
    ? '%ezpz_cluster stacks shows where ranks are stuck.'
    : 'Collectives no longer work.';
  return `${cause} ${restart} their variables.`;
}

function ActionButton({
  link,
  perform,
  action
}: Props & { action: keyof typeof ACTIONS }): React.ReactElement {
  const { label, caption } = ACTIONS[action];
  return (
    <button type="button" title={caption} disabled={!link.can(action)} onClick={() => perform(action)}>
      {label}
    </button>
  );
}

function Controls(props: Props): React.ReactElement {
  const { link, perform } = props;
  const report = link.report;
  if (report && (report.state !== 'stopped' || report.pending)) {
    return (
      <div className="ezpz-controls">
        {(['interrupt', 'restart', 'stop'] as const).map(action => (
          <ActionButton key={action} action={action} {...props} />
        ))}
      </div>
    );
  }
  return (
    <div className="ezpz-controls">
      <input
        aria-label="Flags for start"
        title="The flags of %ezpz_cluster start"
        placeholder="Flags, such as -n 4"
        spellCheck={false}
        value={link.flags}
        onChange={event => link.setFlags(event.target.value)}
        onKeyDown={event => {
          if (event.key === 'Enter') {
            event.preventDefault();
            focusActiveCell(link.notebook);
            perform('start');
          }
        }}
      />
      <ActionButton action="start" {...props} />
    </div>
  );
}

/** It has a row of its own, so that no other button moves under the pointer when it comes or goes. */
function ResumeButton({ link }: { link: Link }): React.ReactElement | null {
  return link.canResume ? (
    <div className="ezpz-controls">
      <button
        type="button"
        title="Go on with the cell that was cut off, in a new cell with %ezpz_resume"
        onClick={() => link.resume()}
      >
        Resume
      </button>
    </div>
  ) : null;
}

function Cluster(props: Props): React.ReactElement {
  const { link } = props;
  const { report, notice } = link;
  const [state, text] = headline(link);
  const hint = advice(link);
  return (
    <>
      <div className="ezpz-headline">
        <strong className="ezpz-state" data-state={state} role="status">
          {text}
        </strong>
        {report && report.size > 0 && (
          <span>{`${count(report.size, 'rank')} on ${count(report.hosts, 'host')}`}</span>
        )}
      </div>
      <Controls {...props} />
      <ResumeButton link={link} />
      {report?.job && report.job !== notice?.text && <p className="ezpz-job">{report.job}</p>}
      {report?.idle && <p className="ezpz-job ezpz-urgent">{report.idle}</p>}
      {report?.snapshot && <p className="ezpz-hint ezpz-snapshot">{report.snapshot}</p>}
      {hint && <p className="ezpz-hint">{hint}</p>}
      {report?.automatic && (
        <p className="ezpz-mode">
          <strong>Automatic mode:</strong> cells run on the ranks, unless they start with %%local.
        </p>
      )}
      <OtherFlagsWarning link={link} />
      {notice && <NoticeBox notice={notice} dismiss={() => link.dismissNotice()} />}
      <KeptClusters link={link} />
      <SetUpOffer link={link} />
      {report && report.size > 0 && (
        <div className={link.silent ? 'ezpz-stale' : ''}>
          <Totals report={report} />
          <Ranks link={link} report={report} />
          <Variables link={link} />
        </div>
      )}
    </>
  );
}

export function View({ link, perform }: Omit<Props, 'link'> & { link: Link | null }): React.ReactElement {
  const obstacle = link ? OUT_OF_REACH[link.reach] : 'Open a notebook to see its ranks.';
  return (
    <>
      <header>
        <h2>Ranks</h2>
        <span title={link?.notebook.context.path}>{link?.notebook.title.label}</span>
      </header>
      {link && !obstacle ? (
        <Cluster link={link} perform={perform} />
      ) : (
        <p className="ezpz-hint">{obstacle}</p>
      )}
    </>
  );
}
