/** The output notebook of a submitted job: it opens up to date, and opening it is no change to save. */

import { JupyterFrontEndPlugin } from '@jupyterlab/application';
import { INotebookTracker, NotebookPanel } from '@jupyterlab/notebook';
import { ServerConnection } from '@jupyterlab/services';

const SUBMISSION_KEY = 'ezpz_nb_submission'; // in the metadata of the cell that says how the job stands
const KERNEL_KEYS = ['kernelspec', 'language_info'];

function submissionOf({ context }: NotebookPanel): string | undefined {
  return context.model.cells.get(0)?.getMetadata(SUBMISSION_KEY);
}

/** JupyterLab describes its own kernel in the metadata, and autosave would then write over the job's file. */
function ignoreKernelMetadata(notebook: NotebookPanel): void {
  const { model } = notebook.context;
  model.metadataChanged.connect((_, { key }) => {
    if (KERNEL_KEYS.includes(key) && !model.dirty && submissionOf(notebook)) {
      queueMicrotask(() => (model.dirty = false));
    }
  });
}

/** A job that was cancelled in the queue never ran, so the server asks the scheduler and corrects the file. */
async function bringUpToDate(notebook: NotebookPanel, server: ServerConnection.ISettings): Promise<void> {
  const { context } = notebook;
  await context.ready;
  const submission = submissionOf(notebook);
  if (!submission) {
    return;
  }
  const address = `${server.baseUrl}ezpz_nb/job-output?${new URLSearchParams({ submission })}`;
  const reply = await ServerConnection.makeRequest(address, { method: 'POST' }, server);
  if (reply.ok && (await reply.json()).corrected && !notebook.isDisposed && !context.model.dirty) {
    await context.revert();
  }
}

export const jobOutputPlugin: JupyterFrontEndPlugin<void> = {
  id: 'ezpz-nb:job-output',
  description: "Keeps a submitted job's output notebook true and unchanged.",
  autoStart: true,
  requires: [INotebookTracker],
  activate: (app, notebooks: INotebookTracker) => {
    notebooks.widgetAdded.connect((_, notebook) => {
      ignoreKernelMetadata(notebook);
      void bringUpToDate(notebook, app.serviceManager.serverSettings);
    });
  }
};
