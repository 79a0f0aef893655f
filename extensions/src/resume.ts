/** The panel's Resume button. The cell's output and its chart need a cell to appear under. */

import { NotebookActions } from '@jupyterlab/notebook';

import { Link } from './link';

const MAGIC = '%ezpz_resume';

export async function resume(link: Link): Promise<void> {
  const { content, sessionContext } = link.notebook;
  if (content.activeCell?.model.sharedModel.getSource().trim() !== MAGIC) {
    NotebookActions.insertBelow(content);
    NotebookActions.changeCellType(content, 'code');
    content.activeCell?.model.sharedModel.setSource(MAGIC);
    // Run All, and a submitted job, then go past this cell when it has nothing to resume.
    content.activeCell?.model.setMetadata('tags', ['raises-exception']);
  }
  await NotebookActions.run(content, sessionContext);
}
