/** A notebook's language, its lines that set up the ranks, and its focus. */

import { NotebookPanel } from '@jupyterlab/notebook';

const START_LINE = /^([ \t]*)%ezpz_cluster(?:[ \t]+start)?(?:[ \t]+(-.*?))?([ \t]+#.*|[ \t]*)$/gm;
const LOAD_LINE = /^[ \t]*%(?:re)?load_ext[ \t]+ezpz_nb\b/m;

/** The kernel's specification is known at once; its own word would wait for a busy cell. */
export function isPython(notebook: NotebookPanel): boolean {
  const session = notebook.sessionContext;
  const specification = session.specsManager.specs?.kernelspecs[session.session?.kernel?.name ?? ''];
  const language = specification?.language || notebook.model?.defaultKernelLanguage || 'python';
  return /^python/i.test(language);
}

/** The text of each cell, which is empty unless it is a code cell. */
export function sources(notebook: NotebookPanel): string[] {
  return [...(notebook.model?.cells ?? [])].map(cell =>
    cell.type === 'code' ? cell.sharedModel.getSource() : ''
  );
}

/** The first `%ezpz_cluster start` in the notebook that is not a dry run, if it has one. */
function findStart(notebook: NotebookPanel): { cell: number; match: RegExpMatchArray } | null {
  for (const [cell, source] of sources(notebook).entries()) {
    for (const match of source.matchAll(START_LINE)) {
      if (!match[2]?.includes('--dry-run')) {
        return { cell, match };
      }
    }
  }
  return null;
}

export function startLine(flags: string): string {
  return `%ezpz_cluster start ${flags}`.trim();
}

export function startFlags(notebook: NotebookPanel): string | null {
  const found = findStart(notebook);
  return found && (found.match[2] ?? '');
}

export function setStartFlags(notebook: NotebookPanel, flags: string): void {
  const found = findStart(notebook);
  if (found) {
    const [line, indent, , comment] = found.match;
    const from = found.match.index!;
    const cell = notebook.model!.cells.get(found.cell).sharedModel;
    cell.updateSource(from, from + line.length, `${indent}${startLine(flags)}${comment}`);
    void notebook.content.scrollToItem(found.cell);
  }
}

/** The lines that the notebook lacks to start such ranks by itself. */
export function missingSetUp(notebook: NotebookPanel, flags: string): string {
  const load = '%load_ext ezpz_nb';
  if (startFlags(notebook) === null) {
    return `${load}\n${startLine(flags)}`;
  }
  return sources(notebook).some(source => LOAD_LINE.test(source)) ? '' : load;
}

/** Give the keyboard to the active cell. `Notebook.activate` would do so later, and not from its toolbar. */
export function focusActiveCell(notebook: NotebookPanel): void {
  const cell = notebook.content.activeCell;
  if (cell && !cell.editor?.hasFocus()) {
    cell.node.focus({ preventScroll: true });
  }
}
