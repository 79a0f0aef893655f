/** The totals of a world, and one page of its ranks. */

import * as React from 'react';

import { bytes, clock, count } from './format';
import { Link } from './link';
import { Rank, RANK_STATES, Report } from './protocol';

const LITTLE_TIME_SECONDS = 300;

export function Totals({ report }: { report: Report }): React.ReactElement {
  const states = RANK_STATES.filter(state => report.counts[state]);
  const time = report.time_left;
  return (
    <div className="ezpz-totals">
      <div className="ezpz-bar" aria-hidden>
        {states.map(state => (
          <span key={state} data-state={state} style={{ flexGrow: report.counts[state] }} />
        ))}
      </div>
      <dl>
        <dt>Ranks</dt>
        <dd>{states.map(state => `${count(report.counts[state]!)} ${state}`).join(', ')}</dd>
        <dt>Memory</dt>
        <dd>{bytes(report.memory)}</dd>
        {report.device_memory > 0 && (
          <>
            <dt>On devices</dt>
            <dd>{bytes(report.device_memory)}</dd>
          </>
        )}
        {time !== null && (
          <>
            <dt>Time left</dt>
            <dd className={time < LITTLE_TIME_SECONDS ? 'ezpz-urgent' : ''}>{clock(time)}</dd>
          </>
        )}
      </dl>
    </div>
  );
}

function Row({ rank }: { rank: Rank }): React.ReactElement {
  const alive = rank.state !== 'dead';
  return (
    <tr data-rank={rank.rank}>
      <td>{rank.rank}</td>
      <td>
        <span className="ezpz-state" data-state={rank.state}>
          {rank.state}
        </span>
        <div className="ezpz-pid">pid {rank.pid}</div>
      </td>
      <td>
        {rank.device}
        {alive && rank.utilization !== null && (
          <span title="Utilisation of the device">&nbsp;{rank.utilization}%</span>
        )}
      </td>
      <td>
        {alive && bytes(rank.memory)}
        {alive && rank.device_memory > 0 && <div title="On the device">+ {bytes(rank.device_memory)}</div>}
      </td>
    </tr>
  );
}

function Pager({ link, report }: { link: Link; report: Report }): React.ReactElement {
  const first = report.page * report.page_size;
  const last = first + report.ranks.length;
  const turn = (label: string, sign: string, step: number, possible: boolean) => (
    <button
      aria-label={label}
      title={label}
      disabled={!possible}
      onClick={() => link.show(link.filter, report.page + step)}
    >
      {sign}
    </button>
  );
  return (
    <div className="ezpz-pager">
      <span>
        {report.matches
          ? `${count(first + 1)}–${count(last)} of ${count(report.matches)}`
          : 'No rank matches.'}
      </span>
      {turn('Previous ranks', '‹', -1, first > 0)}
      {turn('Next ranks', '›', 1, last < report.matches)}
    </div>
  );
}

export function Ranks({ link, report }: { link: Link; report: Report }): React.ReactElement {
  const paged = report.size > report.page_size || link.filter !== '';
  return (
    <>
      {paged && (
        <div className="ezpz-finder">
          <input
            type="search"
            aria-label="Filter ranks"
            placeholder="Filter: 0-7, a host or a state"
            spellCheck={false}
            value={link.filter}
            onChange={event => link.show(event.target.value, 0)}
          />
          <Pager link={link} report={report} />
        </div>
      )}
      <table className="ezpz-ranks">
        <thead>
          <tr>
            {['Rank', 'State', 'Device', 'Memory'].map(heading => (
              <th key={heading} scope="col">
                {heading}
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          {report.ranks.map((rank, index) => (
            <React.Fragment key={rank.rank}>
              {rank.host !== report.ranks[index - 1]?.host && (
                <tr>
                  <th className="ezpz-host" colSpan={4} title={rank.host}>
                    {rank.host}
                  </th>
                </tr>
              )}
              <Row rank={rank} />
            </React.Fragment>
          ))}
        </tbody>
      </table>
    </>
  );
}
