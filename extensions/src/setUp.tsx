/** Says when the notebook's own lines would not give it the ranks that the panel has, and mends them. */

import * as React from 'react';

import { insertSetUp } from './addedCells';
import { Link } from './link';
import { missingSetUp, setStartFlags, startLine } from './notebook';

export function OtherFlagsWarning({ link }: { link: Link }): React.ReactElement | null {
  const { notebook, report } = link;
  const refused = link.refusedFlags;
  if (refused === null) {
    return null;
  }
  const flags = notebook.model?.readOnly ? null : report!.started_with;
  return (
    <section className="ezpz-card ezpz-warning" aria-label="Other flags">
      <p>
        These ranks have other flags than the notebook's line:<code>{startLine(refused)}</code>It will fail
        until you {flags !== null && 'change it, or '}shut them down.
      </p>
      {flags !== null && (
        <button title={startLine(flags)} onClick={() => setStartFlags(notebook, flags)}>
          Change the Line to Match
        </button>
      )}
    </section>
  );
}

export function SetUpOffer({ link }: { link: Link }): React.ReactElement | null {
  const { notebook, report } = link;
  const flags = report?.size ? report.started_with : null;
  const lines = flags !== null && !notebook.model?.readOnly && missingSetUp(notebook, flags);
  return lines ? (
    <div className="ezpz-card">
      <p>In a new kernel, this notebook would not start its ranks.</p>
      <button title={lines} onClick={() => insertSetUp(notebook, lines)}>
        Insert Set-up Cell
      </button>
    </div>
  ) : null;
}
