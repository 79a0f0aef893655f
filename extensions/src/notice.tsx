/** What an action of the panel has to say. */

import { Dialog, showDialog } from '@jupyterlab/apputils';
import { closeIcon } from '@jupyterlab/ui-components';
import * as React from 'react';

import { Notice } from './protocol';

function showWhole(text: string): void {
  void showDialog({
    title: 'The ranks did not start',
    body: <pre className="ezpz-whole-notice">{text}</pre>,
    buttons: [Dialog.okButton({ label: 'Close' })]
  });
}

export function NoticeBox({ notice, dismiss }: { notice: Notice; dismiss: () => void }): React.ReactElement {
  return (
    <div className="ezpz-notice" role={notice.failed ? 'alert' : 'note'}>
      <div>
        {notice.summary ?? notice.text}
        {notice.summary && <button onClick={() => showWhole(notice.text)}>Show Details</button>}
      </div>
      <button aria-label="Dismiss" title="Dismiss" onClick={dismiss}>
        <closeIcon.react tag="span" />
      </button>
    </div>
  );
}
