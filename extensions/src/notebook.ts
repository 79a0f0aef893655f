/** Facts read from a notebook. */

import { NotebookPanel } from '@jupyterlab/notebook';

const START_LINE = /^[ \t]*%ezpz_cluster(?:[ \t]+start)?(?:[ \t]+(-.*?))?(?:[ \t]+#.*|[ \t]*)$/gm;
const LOAD_LINE = /^[ \t]*%(?:re)?load_ext[ \t]+ezpz_nb\b/m;

/** The kernel's specification is known at once; its own word would wait for a busy cell. */
export function isPython(notebook: NotebookPanel): boolean {
  const session = notebook.sessionContext;
  const specification = session.specsManager.specs?.kernelspecs[session.session?.kernel?.name ?? ''];
  const language = specification?.language || notebook.model?.defaultKernelLanguage || 'python';
  return /^python/i.test(language);
}

function sources(notebook: NotebookPanel): string[] {
  return [...(notebook.model?.cells ?? [])].map(cell =>
    cell.type === 'code' ? cell.sharedModel.getSource() : ''
  );
}

/** The flags of the first `%ezpz_cluster start` in the notebook that is not a dry run, if it has one. */
export function startFlags(notebook: NotebookPanel): string | null {
  for (const source of sources(notebook)) {
    for (const [, flags = ''] of source.matchAll(START_LINE)) {
      if (!flags.includes('--dry-run')) {
        return flags;
      }
    }
  }
  return null;
}

/** The lines that the notebook lacks to start such ranks by itself. */
export function missingSetUp(notebook: NotebookPanel, flags: string): string {
  const load = '%load_ext ezpz_nb';
  if (startFlags(notebook) === null) {
    return `${load}\n%ezpz_cluster start ${flags}`.trim();
  }
  return sources(notebook).some(source => LOAD_LINE.test(source)) ? '' : load;
}

export function insertAtTop(notebook: NotebookPanel, source: string): void {
  notebook.model?.sharedModel.insertCell(0, { cell_type: 'code', source, metadata: { trusted: true } });
  notebook.content.activeCellIndex = 0;
  void notebook.content.scrollToItem(0);
}
