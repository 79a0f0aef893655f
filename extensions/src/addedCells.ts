/** The cells that the panel adds to a notebook. */

import { CodeCell } from '@jupyterlab/cells';
import { NotebookActions, NotebookPanel } from '@jupyterlab/notebook';
import { OutputArea } from '@jupyterlab/outputarea';

import { focusActiveCell, sources } from './notebook';

const RESUME = '%ezpz_resume';
// It is only a comment, so Run All, a submitted job and an export have nothing to do for it.
const ATTACHED = '# Output of the kept ranks that the panel attached';

function insert(notebook: NotebookPanel, index: number, source: string, metadata = {}): void {
  const cell = { cell_type: 'code', source, metadata: { trusted: true, ...metadata } };
  notebook.model?.sharedModel.insertCell(index, cell);
}

function select(notebook: NotebookPanel, index: number): void {
  notebook.content.activeCellIndex = index;
  notebook.content.deselectAll();
  focusActiveCell(notebook);
}

/** Show a cell whose output is about to grow. A browser would hold the focused cell below it still instead. */
function showFromTop(notebook: NotebookPanel, index: number): void {
  const next = notebook.content.widgets[index + 1];
  next?.node.style.setProperty('overflow-anchor', 'none');
  void notebook.content.scrollToItem(index, 'start');
}

export function insertSetUp(notebook: NotebookPanel, source: string): void {
  insert(notebook, 0, source);
  select(notebook, 0);
  void notebook.content.scrollToItem(0);
}

/** Run `%ezpz_resume` as Shift+Enter would, so that the next Shift+Enter does not wipe its output. */
export async function runResume(notebook: NotebookPanel): Promise<void> {
  const { content, sessionContext } = notebook;
  const [active, cells] = [content.activeCellIndex, sources(notebook)];
  const existing = [active, active - 1].find(index => cells[index]?.trim() === RESUME);
  const isEmpty = content.activeCell?.model.sharedModel.getSource() === '';
  const index = existing ?? (isEmpty ? active : active + 1);
  if (existing === undefined) {
    // With this tag, Run All and a submitted job go past the cell when it has nothing to resume.
    insert(notebook, index, RESUME, { tags: ['raises-exception'] });
  }
  select(notebook, index);
  const run = NotebookActions.runAndAdvance(content, sessionContext);
  showFromTop(notebook, index);
  await run;
}

/**
 * Run a line that attaches ranks, whose running cell then writes under a cell of the notebook.
 * A new cell goes above the active one, where Shift+Enter does not come by and wipe that output.
 */
export async function runAttach(notebook: NotebookPanel, line: string): Promise<void> {
  const { content, sessionContext } = notebook;
  let index = sources(notebook).indexOf(ATTACHED);
  if (index < 0) {
    index = Math.max(0, content.activeCellIndex);
    insert(notebook, index, ATTACHED);
  }
  const { model, outputArea } = content.widgets[index] as CodeCell;
  const metadata = { cellId: model.id, deletedCells: [] }; // as JupyterLab sends with a cell
  const reply = OutputArea.execute(line, outputArea, sessionContext, metadata);
  model.trusted = true; // any earlier output is gone by now
  showFromTop(notebook, index);
  await reply;
}
