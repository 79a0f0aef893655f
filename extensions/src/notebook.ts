/** Facts read from a notebook. */

import { NotebookPanel } from '@jupyterlab/notebook';

const START_LINE = /^[ \t]*%ezpz_cluster(?:[ \t]+start)?(?:[ \t]+(-.*?))?(?:[ \t]+#.*|[ \t]*)$/gm;

/** The kernel's specification is known at once; its own word would wait for a busy cell. */
export function isPython(notebook: NotebookPanel): boolean {
  const session = notebook.sessionContext;
  const specification = session.specsManager.specs?.kernelspecs[session.session?.kernel?.name ?? ''];
  const language = specification?.language || notebook.model?.defaultKernelLanguage || 'python';
  return /^python/i.test(language);
}

/** The flags of the first `%ezpz_cluster start` in the notebook that is not a dry run. */
export function startFlags(notebook: NotebookPanel): string {
  for (const cell of notebook.model?.cells ?? []) {
    const source = cell.type === 'code' ? cell.sharedModel.getSource() : '';
    for (const [, flags = ''] of source.matchAll(START_LINE)) {
      if (!flags.includes('--dry-run')) {
        return flags;
      }
    }
  }
  return '';
}
