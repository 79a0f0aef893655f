/** Clusters that have outlived their kernel, and wait for another. */

import { Dialog, showDialog } from '@jupyterlab/apputils';
import * as React from 'react';

import { clock, count } from './format';
import { Link } from './link';
import { Kept } from './protocol';

async function shutDown(link: Link, { name, size }: Kept): Promise<void> {
  const { button } = await showDialog({
    title: `Shut down the kept ranks of ${link.notebook.title.label}?`,
    body: size
      ? `The variables on ${count(size, 'rank')} will be lost, and a cell that they run will end.`
      : 'Their job will be cancelled.',
    buttons: [Dialog.cancelButton(), Dialog.warnButton({ label: 'Shut Down' })],
    defaultButton: 0
  });
  if (button.accept) {
    await link.act('stop', { name });
  }
}

function Card({ link, kept, canEnd }: { link: Link; kept: Kept; canEnd: boolean }): React.ReactElement {
  const whose = kept.ours ? 'this notebook' : (kept.notebook?.split('/').pop() ?? 'another kernel');
  const what = kept.size ? count(kept.size, 'kept rank') : 'A kept job';
  const disabled = !link.can('attach');
  return (
    <section className="ezpz-card" aria-label="Kept ranks">
      <strong title={kept.notebook ?? undefined}>{`${what} of ${whose}`}</strong>
      <div className="ezpz-name">{kept.name}</div>
      <dl>
        <dt>State</dt>
        <dd>{kept.state ?? 'asking…'}</dd>
        <dt>Kept for</dt>
        <dd>{clock(kept.seconds_left)}</dd>
      </dl>
      <div className="ezpz-controls">
        <button disabled={disabled} onClick={() => void link.act('attach', { name: kept.name })}>
          Attach
        </button>
        {canEnd && (
          <button disabled={disabled} onClick={() => void shutDown(link, kept)}>
            Shut Down
          </button>
        )}
      </div>
    </section>
  );
}

export function KeptClusters({ link }: { link: Link }): React.ReactElement {
  return (
    <>
      {link.kept.map((kept, index) => (
        <Card key={kept.name} link={link} kept={kept} canEnd={kept.ours && index === 0} />
      ))}
    </>
  );
}
