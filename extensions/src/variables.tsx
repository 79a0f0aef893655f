/** The ranks' variables, as they were when the user last asked. */

import * as React from 'react';

import { count, timeOfDay } from './format';
import { HeldList, Link } from './link';
import { Taken, Variable } from './protocol';

const FILTER_ABOVE = 12;

function Row({ variable }: { variable: Variable }): React.ReactElement {
  const { name, facts, across_ranks, value, values, note } = variable;
  return (
    <li>
      <div className="ezpz-variable">
        <code>{name}</code>
        <span className="ezpz-state" data-across={across_ranks.split(' ')[0]}>
          {across_ranks}
        </span>
      </div>
      <div className="ezpz-facts">
        {facts.map((fact, index) => (
          <span key={index}>{index < facts.length - 1 ? `${fact} · ` : fact}</span>
        ))}
      </div>
      {value && <code className="ezpz-value">{value}</code>}
      {values.map(([ranks, text], index) => (
        <code key={index} className="ezpz-value">
          <span title="Ranks">[{ranks}]</span> {text}
        </code>
      ))}
      {note && <div className="ezpz-facts">{note}</div>}
    </li>
  );
}

function When({ list, taken }: { list: HeldList; taken: Taken }): React.ReactElement {
  const when = `Taken at ${timeOfDay(list.at)}${taken.in_cell ? ', during a cell' : ''}.`;
  return (
    <p className="ezpz-hint">
      {when} {taken.outdated && <strong className="ezpz-outdated">Out of date.</strong>}
      {taken.in_cell && !taken.outdated && 'It is still running, and may have changed them.'}
    </p>
  );
}

function describeExtent({ total, matches, rows }: HeldList): string | null {
  if (!matches) {
    return total ? 'No variable matches.' : 'The ranks have no variables.';
  }
  if (rows.length < matches) {
    return `The first ${count(rows.length)} of ${count(matches)}. Filter to find the others.`;
  }
  return matches < total ? `${count(matches)} of ${count(total, 'variable')}.` : null;
}

function List({ link, list, taken }: { link: Link; list: HeldList; taken: Taken }): React.ReactElement {
  const extent = describeExtent(list);
  const filtered = list.total > FILTER_ABOVE || list.rows.length < list.total || link.variableFilter !== '';
  return (
    <>
      <When list={list} taken={taken} />
      {list.notes.map((note, index) => (
        <p key={index} className="ezpz-hint">
          {note}
        </p>
      ))}
      {filtered && (
        <div className="ezpz-finder">
          <input
            type="search"
            aria-label="Filter variables"
            placeholder="Filter: a name, a type, differs"
            spellCheck={false}
            value={link.variableFilter}
            onChange={event => link.filterVariables(event.target.value)}
          />
        </div>
      )}
      {extent && <p className="ezpz-hint">{extent}</p>}
      <ul data-outdated={taken.outdated}>
        {list.rows.map((variable, index) => (
          <Row key={index} variable={variable} />
        ))}
      </ul>
    </>
  );
}

export function Variables({ link }: { link: Link }): React.ReactElement | null {
  const { report, variableList: list } = link;
  if (!report?.variables) {
    return null;
  }
  const { pending, error, taken } = report.variables;
  return (
    <section className="ezpz-variables" aria-label="Variables">
      <div className="ezpz-heading">
        <h2>Variables</h2>
        <button
          type="button"
          title="List the ranks' variables, as %ezpz_whos does. A running cell pauses for a moment."
          disabled={pending || report.pending !== null}
          onClick={() => void link.listVariables()}
        >
          {pending ? 'Listing…' : taken ? 'Refresh' : 'Show'}
        </button>
      </div>
      {error && (
        <div className="ezpz-notice" role="alert">
          <div>{error}</div>
        </div>
      )}
      {list && taken && <List link={link} list={list} taken={taken} />}
    </section>
  );
}
